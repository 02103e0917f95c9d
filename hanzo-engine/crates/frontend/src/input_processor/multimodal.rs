//! From the images and recordings of a chat to tiles, and their places in its prompt.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::budget::MediaAllowance;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Error, Result, TextMessages, cancel};
use hanzo_engine_media as media;
use hanzo_engine_media::DecodeMode;
use hanzo_engine_models::multimodal::{MultimodalProcessor, ProcessedInput};
use hanzo_engine_models::vision::ImageAttention;
use hanzo_engine_text::{PlaceholderExpansions, Tokenizer};

/// Reads each attachment of a request once, however often its chat is shortened and tried again.
pub(crate) struct Cuts<'a> {
    senses: &'a MultimodalProcessor,
    detail: DecodeMode,
    /// Taken when the first attachment is read.
    allowance: RefCell<Option<MediaAllowance>>,
    /// Each with whether its chat had images, which some models' hearing depends on.
    known: RefCell<Vec<(Attachment, bool, Rc<Piece>)>>,
}

struct Piece {
    text: String,
    tiles: Vec<Arc<MultimodalItem>>,
}

/// Those of one chat.
pub(crate) struct Attached<'a> {
    senses: &'a MultimodalProcessor,
    /// For each sense, in order.
    pieces: [Vec<Rc<Piece>>; 2],
}

impl<'a> Cuts<'a> {
    pub fn new(senses: &'a MultimodalProcessor) -> Self {
        Self { senses, detail: DecodeMode::Pixels, allowance: RefCell::default(), known: RefCell::default() }
    }

    /// For a prompt whose tokens are wanted, and which will not be run. No image is decoded.
    pub fn for_counting(senses: &'a MultimodalProcessor) -> Self {
        Self { detail: DecodeMode::HeaderOnly, ..Self::new(senses) }
    }

    /// Reading starts from the newest, and stops once `context` is full.
    pub fn of(&self, chat: &TextMessages, context: Option<usize>) -> Result<Attached<'a>> {
        let (mut pieces, mut tokens) = ([Vec::new(), Vec::new()], 0);
        let has_images = chat.attachments().any(|attachment| matches!(attachment, Attachment::Image(_)));
        if chat.attachments().next().is_some() {
            hanzo_engine_text::validate_chat(chat)?;
        }
        for attachment in chat.attachments().rev() {
            let piece = self.cut(attachment, has_images)?;
            tokens += piece.tiles.iter().map(|tile| tile.num_tokens()).sum::<usize>();
            if let Some(context) = context.filter(|&context| tokens >= context) {
                return Err(Error::prompt_too_long(tokens, false, context));
            }
            pieces[attachment.modality_index()].insert(0, piece);
        }
        Ok(Attached { senses: self.senses, pieces })
    }

    fn cut(&self, attachment: &Attachment, has_images: bool) -> Result<Rc<Piece>> {
        let is_same = |(known, beside, _): &&(Attachment, bool, _)| {
            known.shares_data_with(attachment) && *beside == has_images
        };
        if let Some((.., piece)) = self.known.borrow().iter().find(is_same) {
            return Ok(Rc::clone(piece));
        }
        cancel::check()?;
        let mut allowance = self.allowance.borrow_mut();
        if self.detail == DecodeMode::Pixels && allowance.is_none() {
            *allowance = Some(MediaAllowance::wait()?);
        }
        let ProcessedInput { replacement: text, items: mut tiles } = match (attachment, self.senses) {
            (Attachment::Image(image), MultimodalProcessor { image: Some((_, cut)), .. }) => {
                media::with_decoded_image(image, self.detail, cut)?
            }
            (Attachment::Audio(audio), MultimodalProcessor { audio: Some((_, cut)), .. }) => {
                cut(&media::decode_audio(audio)?, has_images)?
            }
            (Attachment::Image(_), MultimodalProcessor { audio: None, .. }) => {
                return Err(Error::argument("image", "this model reads only text; use a vision model"));
            }
            (Attachment::Image(_), _) => {
                return Err(Error::argument("image", "this model cannot see; use a vision model"));
            }
            (Attachment::Audio(_), _) if !cfg!(feature = "audio") => {
                return Err(media::missing_feature_error("audio", "recordings"));
            }
            (Attachment::Audio(_), _) => {
                return Err(Error::argument("audio", "this model cannot hear; use one such as Voxtral"));
            }
        };
        for tile in &mut tiles {
            match allowance.as_mut() {
                Some(allowance) => tile.lease = Some(allowance.spend(tile.bytes())?),
                None => tile.spectrogram = Vec::new(),
            }
        }
        let piece = Rc::new(Piece { text, tiles: tiles.into_iter().map(Arc::new).collect() });
        self.known.borrow_mut().push((attachment.clone(), has_images, Rc::clone(&piece)));
        Ok(piece)
    }
}

impl Attached<'_> {
    /// For each sense that the model has.
    pub fn expansions(&self, tokenizer: &Tokenizer, vocab_size: usize) -> Vec<PlaceholderExpansions<'_>> {
        let all = self.senses.markups().into_iter().zip(&self.pieces).zip(["images", "recordings"]);
        let own = all.filter_map(|((markup, pieces), plural)| {
            // Some models' files leave it out, or have no logit for it.
            let placeholder_id = tokenizer
                .token_to_id(markup?.placeholder)
                .filter(|&id| (id as usize) < vocab_size)
                .unwrap_or(0);
            Some(PlaceholderExpansions {
                format: markup?,
                placeholder_id,
                replacements: pieces.iter().map(|piece| &*piece.text).collect(),
                plural_name: plural,
            })
        });
        own.collect()
    }

    /// Is given the positions of the placeholders of each of those senses.
    pub fn outline(&self, placeholders: &[Vec<usize>]) -> PromptMetadata {
        let gaze = self.senses.image.as_ref().map(|(architecture, _)| architecture.image_attention);
        let mut outline = PromptMetadata {
            uses_cross_attention: gaze == Some(ImageAttention::CrossAttention),
            ..PromptMetadata::default()
        };
        let own = self.senses.markups().into_iter().zip(&self.pieces).filter(|(markup, _)| markup.is_some());
        for ((_, pieces), placeholders) in own.zip(placeholders) {
            let mut end = 0;
            for tile in pieces.iter().flat_map(|piece| &piece.tiles) {
                let start = placeholders[placeholders.partition_point(|&position| position < end)];
                end = start + tile.num_tokens();
                outline.multimodal_items.push((start, Arc::clone(tile)));
                outline
                    .bidirectional_spans
                    .extend((gaze == Some(ImageAttention::Bidirectional)).then_some(start..end));
            }
        }
        outline.multimodal_items.sort_by_key(|(start, _)| *start);
        outline
    }
}
