//! Decodes an audio input to chunks of mono samples, at the input's own rate.

use std::io::{Cursor, ErrorKind};

use hanzo_engine_core::request::AudioSource;
use hanzo_engine_core::{AudioInput, Error, Result};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::errors::Error as SymphoniaError;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;

use super::decode_error;
use super::opus::{self, OpusDecoder};
use crate::input::{open_file, read_url};

const FORMATS: &str = "WAV, MP3, FLAC, Ogg, WebM or M4A";
/// The length of a chunk of an input that is samples already.
const CHUNK_SAMPLES: usize = 1 << 14;
/// A damaged packet is skipped, as players do, unless more than this many come in a row.
const MAX_BAD_PACKETS: usize = 32;

/// Consecutive mono samples.
pub(super) struct Chunk {
    pub samples: Vec<f32>,
    pub sample_rate: usize,
}

pub(super) enum Decoder {
    /// An input that is samples already, of which `position` have been read.
    Samples {
        audio: AudioInput,
        position: usize,
    },
    File(FileDecoder),
}

impl Decoder {
    pub fn open(audio: &AudioInput) -> Result<Self> {
        let source: Box<dyn MediaSource> = match &*audio.0 {
            AudioSource::Samples { .. } => return Ok(Self::Samples { audio: audio.clone(), position: 0 }),
            AudioSource::Encoded(_) => Box::new(Cursor::new(EncodedBytes(audio.clone()))),
            AudioSource::Path(path) => Box::new(open_file("audio", path, u64::MAX)?),
            AudioSource::Url { url, public_only } => {
                Box::new(Cursor::new(read_url("audio", url, *public_only)?))
            }
        };
        FileDecoder::open(source).map(Self::File)
    }

    /// `None` at the end of the recording.
    pub fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        match self {
            Self::File(file) => file.next_chunk(),
            Self::Samples { audio, position } => {
                let AudioSource::Samples { samples, sample_rate } = &*audio.0 else { return Ok(None) };
                let Some(chunk) = samples[*position..].chunks(CHUNK_SAMPLES).next() else { return Ok(None) };
                *position += chunk.len();
                Ok(Some(Chunk { samples: chunk.to_vec(), sample_rate: *sample_rate as usize }))
            }
        }
    }
}

/// Lends the bytes of an encoded input to the decoder without copying them.
struct EncodedBytes(AudioInput);

impl AsRef<[u8]> for EncodedBytes {
    fn as_ref(&self) -> &[u8] {
        if let AudioSource::Encoded(bytes) = &*self.0.0 { bytes } else { &[] }
    }
}

pub(super) struct FileDecoder {
    container: Box<dyn FormatReader>,
    track: Track,
    has_decoded_any: bool,
}

impl FileDecoder {
    fn open(source: Box<dyn MediaSource>) -> Result<Self> {
        if source.byte_len() == Some(0) {
            return Err(Error::argument("audio", "the file is empty"));
        }
        let stream = MediaSourceStream::new(source, Default::default());
        let probe = symphonia::default::get_probe();
        let container = match probe.probe(&Default::default(), stream, Default::default(), Default::default())
        {
            Ok(container) => container,
            Err(SymphoniaError::Unsupported(_)) => {
                return Err(Error::argument(
                    "audio",
                    format!("it is not a whole {FORMATS} file; save it as one"),
                ));
            }
            Err(error) => return Err(decode_error(error)),
        };
        Ok(Self { track: Track::open_default(&*container)?, container, has_decoded_any: false })
    }

    /// Decodes the next packet that has samples. A file that was cut short ends at the cut.
    fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        let mut errors = Vec::new();
        while errors.len() <= MAX_BAD_PACKETS {
            match self.container.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                Ok(Some(packet)) => match self.track.codec.decode(&packet) {
                    Ok(chunk) if chunk.samples.is_empty() => {}
                    Ok(chunk) => {
                        self.has_decoded_any = true;
                        return Ok(Some(chunk));
                    }
                    Err(error) => errors.push(error),
                },
                Ok(None) => break,
                Err(SymphoniaError::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
                // The next stream of a chained Ogg file begins.
                Err(SymphoniaError::ResetRequired) => self.track = Track::open_default(&*self.container)?,
                Err(error) => errors.push(error),
            }
        }
        // A few bad packets at the very end are harmless, unless there were no good ones.
        match errors.first() {
            Some(error) if !self.has_decoded_any || errors.len() > MAX_BAD_PACKETS => {
                Err(decode_error(error))
            }
            _ => Ok(None),
        }
    }
}

struct Track {
    id: u32,
    codec: Codec,
}

impl Track {
    fn open_default(container: &dyn FormatReader) -> Result<Self> {
        let no_sound = || Error::argument("audio", "the file has no sound");
        let track = container.default_track(TrackType::Audio).ok_or_else(no_sound)?;
        let parameters = track.codec_params.as_ref().and_then(|codec| codec.audio()).ok_or_else(no_sound)?;
        let codec = if parameters.codec == CODEC_ID_OPUS {
            OpusDecoder::new(parameters.extra_data.as_deref().unwrap_or_default()).map(Codec::Opus)
        } else {
            symphonia::default::get_codecs()
                .make_audio_decoder(parameters, &Default::default())
                .map(Codec::Symphonia)
        };
        match codec {
            Ok(codec) => Ok(Self { id: track.id, codec }),
            Err(SymphoniaError::Unsupported(_)) => {
                let reason = format!("its codec, such as surround AAC, is not read; save it as {FORMATS}");
                Err(Error::argument("audio", reason))
            }
            Err(error) => Err(decode_error(error)),
        }
    }
}

enum Codec {
    Symphonia(Box<dyn AudioDecoder>),
    Opus(OpusDecoder),
}

impl Codec {
    fn decode(&mut self, packet: &Packet) -> Result<Chunk, SymphoniaError> {
        match self {
            Self::Opus(decoder) => {
                Ok(downmix(&decoder.decode(packet)?, decoder.channels(), opus::SAMPLE_RATE))
            }
            Self::Symphonia(decoder) => {
                let buffer = decoder.decode(packet)?;
                let mut interleaved = Vec::new();
                buffer.copy_to_vec_interleaved(&mut interleaved);
                Ok(downmix(&interleaved, buffer.spec().channels().count(), buffer.spec().rate() as usize))
            }
        }
    }
}

/// Averages the channels.
fn downmix(interleaved: &[f32], channels: usize, sample_rate: usize) -> Chunk {
    let frames = interleaved.chunks(channels.max(1));
    Chunk { samples: frames.map(|frame| frame.iter().sum::<f32>() / channels as f32).collect(), sample_rate }
}
