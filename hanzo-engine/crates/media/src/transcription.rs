//! The transcript of a recording, and its subtitle formats.

/// What was said in a recording.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Transcription {
    /// The whole transcript. It is empty if nothing was said.
    pub text: String,
    /// The code of the language that was spoken, if it was named or detected.
    pub language: Option<String>,
    /// The length of the recording, in seconds.
    pub duration: f64,
    /// The same text in timed parts: the model's phrases if it timed them, and otherwise up to 30 seconds each.
    pub segments: Vec<Segment>,
    /// The same text word by word, if word timestamps were asked for.
    pub words: Vec<Word>,
}

/// A part of a [`Transcription`].
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// In seconds from the start of the recording.
    pub start: f64,
    /// In seconds from the start of the recording.
    pub end: f64,
    /// What was said.
    pub text: String,
    /// How Whisper arrived at it. Other models give `None`.
    pub decoding: Option<SegmentDecoding>,
}

/// Whisper's measures of a [`Segment`], by which programs judge whether to trust it. All but `tokens` are those of the
/// window of up to 30 seconds that the segment is in.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct SegmentDecoding {
    /// Where the window starts, in seconds from the start of the recording.
    pub window_start: f64,
    /// The ids of the segment's text.
    pub tokens: Vec<u32>,
    /// The temperature of the attempt that was kept.
    pub temperature: f64,
    /// The mean logprob of the tokens. Under -1, the text is doubtful.
    pub avg_logprob: f32,
    /// By how much zlib shrinks the text. Over 2.4, it is repetitive.
    pub compression_ratio: f32,
    /// The probability that the window has no speech.
    pub no_speech_prob: f32,
}

/// A word of a [`Transcription`]. In a language that is written without spaces, it is a few characters.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Word {
    /// In seconds from the start of the recording.
    pub start: f64,
    /// In seconds from the start of the recording.
    pub end: f64,
    /// The word with its punctuation, and no space around it.
    pub text: String,
}

impl Word {
    #[doc(hidden)]
    pub fn new(start: f64, end: f64, text: String) -> Self {
        Self { start, end, text }
    }
}

impl Transcription {
    /// The segments as SubRip subtitles.
    pub fn to_srt(&self) -> String {
        let mut srt = String::new();
        for (number, segment) in (1..).zip(&self.segments) {
            // The format has no escapes, so a space breaks up anything that looks like a cue's times.
            let text = segment.single_line().replace("-->", "-- >");
            srt += &format!("{number}\n{}\n{text}\n\n", segment.cue_times(','));
        }
        srt
    }

    /// The segments as WebVTT subtitles.
    pub fn to_vtt(&self) -> String {
        let mut vtt = String::from("WEBVTT\n\n");
        for segment in &self.segments {
            let text = segment.single_line().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            vtt += &format!("{}\n{text}\n\n", segment.cue_times('.'));
        }
        vtt
    }
}

impl Segment {
    #[doc(hidden)]
    pub fn new(start: f64, end: f64, text: String) -> Self {
        Self { start, end, text, decoding: None }
    }

    fn cue_times(&self, decimal_mark: char) -> String {
        format!("{} --> {}", timestamp(self.start, decimal_mark), timestamp(self.end, decimal_mark))
    }

    /// The text on one line, since a blank line would end a subtitle's cue.
    fn single_line(&self) -> String {
        self.text.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

/// Formats a time as `01:02:03.456`.
fn timestamp(seconds: f64, decimal_mark: char) -> String {
    let total_millis = (seconds * 1000.0).round() as u64;
    let hours = total_millis / 3_600_000;
    let minutes = total_millis / 60_000 % 60;
    let seconds = total_millis / 1000 % 60;
    let millis = total_millis % 1000;
    format!("{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{millis:03}")
}
