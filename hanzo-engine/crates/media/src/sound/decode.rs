//! From an audio file to blocks of one channel.

use std::io::{Cursor, ErrorKind};

use hanzo_engine_core::request::AudioSource;
use hanzo_engine_core::{AudioInput, Error, Result};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};

use super::undecodable;
use crate::locate::{download, regular_file};

const FORMATS: &str = "WAV, MP3, FLAC, Ogg Vorbis or M4A";
const BLOCK: usize = 1 << 14;
/// Players pass over a damaged packet, and so does this, but not over more than so many in a row.
const MAX_BAD_PACKETS: usize = 32;

pub(super) enum Decoder {
    /// With how many have been given.
    Samples(Shared, usize),
    File {
        format: Box<dyn FormatReader>,
        track: Track,
        has_begun: bool,
    },
}

type Track = (u32, Box<dyn AudioDecoder>);

/// Lends a recording's bytes or samples without copying them.
pub(super) struct Shared(AudioInput);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        if let AudioSource::Encoded(bytes) = &*self.0.0 { bytes } else { &[] }
    }
}

impl Decoder {
    pub fn open(audio: &AudioInput) -> Result<Self> {
        let source: Box<dyn MediaSource> = match &*audio.0 {
            AudioSource::Samples { .. } => return Ok(Self::Samples(Shared(audio.clone()), 0)),
            AudioSource::Encoded(_) => Box::new(Cursor::new(Shared(audio.clone()))),
            AudioSource::Path(path) => Box::new(regular_file("audio", path, u64::MAX)?),
            AudioSource::Url { url, public_only } => {
                Box::new(Cursor::new(download("audio", url, *public_only)?))
            }
        };
        if source.byte_len() == Some(0) {
            return Err(Error::argument("audio", "the file is empty"));
        }
        let stream = MediaSourceStream::new(source, Default::default());
        let format = symphonia::default::get_probe().probe(
            &Default::default(),
            stream,
            Default::default(),
            Default::default(),
        );
        let format = format.map_err(|fault| match fault {
            Fault::Unsupported(_) => {
                Error::argument("audio", format!("it is not a whole {FORMATS} file; save it as one"))
            }
            fault => undecodable(fault.to_string()),
        })?;
        Ok(Self::File { track: track_of(&*format)?, format, has_begun: false })
    }

    /// The next samples and their rate. A file that was cut short ends there.
    pub fn next(&mut self) -> Result<Option<(Vec<f32>, usize)>> {
        let (format, track, has_begun) = match self {
            Self::File { format, track, has_begun } => (format, track, has_begun),
            Self::Samples(Shared(audio), given) => {
                let AudioSource::Samples { samples, sample_rate: rate } = &*audio.0 else { return Ok(None) };
                let block = samples[*given..].chunks(BLOCK).next().inspect(|block| *given += block.len());
                return Ok(block.map(|block| (block.to_vec(), *rate as usize)));
            }
        };
        let mut faults = Vec::new();
        while faults.len() <= MAX_BAD_PACKETS {
            let decoded = match format.next_packet() {
                Ok(Some(packet)) if packet.track_id == track.0 => track.1.decode(&packet),
                Ok(Some(_)) => continue,
                Ok(None) => break,
                Err(Fault::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
                // Ogg files can be chained.
                Err(Fault::ResetRequired) => {
                    *track = track_of(&**format)?;
                    continue;
                }
                Err(fault) => Err(fault),
            };
            match decoded {
                Ok(block) if block.is_empty() => {}
                Ok(block) => {
                    let (mut all, channels) =
                        (Vec::<f32>::new(), block.samples_interleaved() / block.frames());
                    block.copy_to_vec_interleaved(&mut all);
                    *has_begun = true;
                    let means =
                        all.chunks(channels.max(1)).map(|frame| frame.iter().sum::<f32>() / channels as f32);
                    return Ok(Some((means.collect(), block.spec().rate() as usize)));
                }
                Err(fault) => faults.push(fault),
            }
        }
        match faults.first().filter(|_| !*has_begun || faults.len() > MAX_BAD_PACKETS) {
            Some(fault) => Err(undecodable(fault.to_string())),
            None => Ok(None),
        }
    }
}

fn track_of(format: &dyn FormatReader) -> Result<Track> {
    let found = format
        .default_track(TrackType::Audio)
        .and_then(|track| Some((track.id, track.codec_params.as_ref()?.audio()?)));
    let (id, parameters) = found.ok_or_else(|| Error::argument("audio", "the file has no sound"))?;
    match symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default()) {
        Ok(decoder) => Ok((id, decoder)),
        Err(Fault::Unsupported(_)) => Err(Error::argument(
            "audio",
            format!("its codec, such as Opus or surround AAC, is not read; save it as {FORMATS}"),
        )),
        Err(fault) => Err(undecodable(fault.to_string())),
    }
}
