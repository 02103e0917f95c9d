//! Opus, which is what browsers and phones record. Symphonia takes its packets out of Ogg, WebM and MP4, but has no
//! decoder for them.

use opus_pure::{MAX_PACKET_SAMPLES, OpusMSDecoder};
use symphonia::core::errors::{Error, Result};
use symphonia::core::packet::Packet;

/// The rate in which Opus counts its samples, whatever was recorded.
pub(super) const SAMPLE_RATE: usize = 48_000;

pub(super) struct OpusDecoder {
    decoder: OpusMSDecoder,
    /// The samples that are still to be dropped from the start, where the encoder warmed up.
    pre_skip: usize,
    gain: f32,
}

impl OpusDecoder {
    /// `header` is the stream's `OpusHead`, as section 5.1 of RFC 7845 lays it out.
    pub fn new(header: &[u8]) -> Result<Self> {
        let fields = header.strip_prefix(b"OpusHead").and_then(|fields| fields.first_chunk::<11>());
        let Some(&[version, channels, skip_0, skip_1, _, _, _, _, gain_0, gain_1, mapping_family]) = fields
        else {
            return Err(Error::DecodeError("the Opus header is missing"));
        };
        // MP4's form of the header has version 0, and is big-endian.
        let read = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let gain_decibels = f32::from(read([gain_0, gain_1]).cast_signed()) / 256.0;
        let decoder = OpusMSDecoder::new(SAMPLE_RATE as i32, channels.into(), mapping_family);
        Ok(Self {
            decoder: decoder.map_err(|_| Error::Unsupported("this layout of Opus channels"))?,
            pre_skip: read([skip_0, skip_1]).into(),
            gain: 10f32.powf(gain_decibels / 20.0),
        })
    }

    pub fn channels(&self) -> usize {
        self.decoder.channels()
    }

    /// The packet's samples, with the channels interleaved.
    pub fn decode(&mut self, packet: &Packet) -> Result<Vec<f32>> {
        // To the decoder an empty packet is a lost one, for which it would make up sound.
        if packet.data.is_empty() {
            return Ok(Vec::new());
        }
        let channels = self.channels();
        let mut samples = vec![0.0; MAX_PACKET_SAMPLES * channels];
        let decoded = self.decoder.decode(&packet.data, MAX_PACKET_SAMPLES, &mut samples);
        let len = decoded.map_err(|_| Error::DecodeError("an Opus packet is not valid"))?;
        let end = len.saturating_sub(packet.trim_end.get() as usize);
        let start = self.pre_skip.min(end);
        self.pre_skip -= start;
        Ok(samples[start * channels..end * channels].iter().map(|sample| sample * self.gain).collect())
    }
}
