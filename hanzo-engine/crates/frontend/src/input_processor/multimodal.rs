//! Runs a chat's images and recordings through the model's processors, and finds where their items lie in the prompt.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::budget::MediaAllowance;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::request::Attachment;
use hanzo_engine_core::{Error, Result, TextMessages, cancel};
use hanzo_engine_media::{DecodeMode, decode_audio, missing_feature_error, with_decoded_image};
use hanzo_engine_models::multimodal::{MultimodalProcessor, ProcessedInput};
use hanzo_engine_models::vision::ImageAttention;
use hanzo_engine_text::{PlaceholderExpansions, PlaceholderFormat, Tokenizer};

/// Processes each attachment of a request once, however often its chat is truncated and rendered again.
pub(crate) struct AttachmentCache<'a> {
    processor: &'a MultimodalProcessor,
    decode_mode: DecodeMode,
    /// The request's share of the memory for media. It is waited for when the first attachment is decoded.
    allowance: RefCell<Option<MediaAllowance>>,
    entries: RefCell<Vec<CacheEntry>>,
}

struct CacheEntry {
    attachment: Attachment,
    /// Part of the key, since a model may process audio differently in a chat that has images.
    chat_has_images: bool,
    processed: Rc<ProcessedAttachment>,
}

struct ProcessedAttachment {
    /// The text that replaces the attachment's marker in the prompt.
    replacement: String,
    items: Vec<Arc<MultimodalItem>>,
}

impl<'a> AttachmentCache<'a> {
    pub fn new(processor: &'a MultimodalProcessor) -> Self {
        Self {
            processor,
            decode_mode: DecodeMode::Pixels,
            allowance: RefCell::default(),
            entries: RefCell::default(),
        }
    }

    /// For a prompt whose tokens are wanted, and which will not be run. No image is decoded.
    pub fn for_counting(processor: &'a MultimodalProcessor) -> Self {
        Self { decode_mode: DecodeMode::HeaderOnly, ..Self::new(processor) }
    }

    /// Processes a chat's attachments, newest first, and fails as soon as their tokens alone fill `context_length`.
    pub fn process_chat(
        &self,
        chat: &TextMessages,
        context_length: Option<usize>,
    ) -> Result<ChatAttachments<'a>> {
        if chat.attachments().next().is_some() {
            hanzo_engine_text::validate_chat(chat)?;
        }
        let has_images = chat.attachments().any(|attachment| matches!(attachment, Attachment::Image(_)));
        let mut by_modality = [Vec::new(), Vec::new()];
        let mut num_tokens = 0;
        for attachment in chat.attachments().rev() {
            let processed = self.get_or_process(attachment, has_images)?;
            num_tokens += processed.items.iter().map(|item| item.num_tokens()).sum::<usize>();
            if let Some(context_length) = context_length
                && num_tokens >= context_length
            {
                return Err(Error::prompt_too_long(num_tokens, false, context_length));
            }
            by_modality[attachment.modality_index()].insert(0, processed);
        }
        Ok(ChatAttachments { processor: self.processor, by_modality })
    }

    fn get_or_process(
        &self,
        attachment: &Attachment,
        chat_has_images: bool,
    ) -> Result<Rc<ProcessedAttachment>> {
        for entry in self.entries.borrow().iter() {
            if entry.attachment.shares_data_with(attachment) && entry.chat_has_images == chat_has_images {
                return Ok(Rc::clone(&entry.processed));
            }
        }
        cancel::check()?;
        let mut allowance = self.allowance.borrow_mut();
        if self.decode_mode == DecodeMode::Pixels && allowance.is_none() {
            *allowance = Some(MediaAllowance::wait()?);
        }
        let ProcessedInput { replacement, mut items } = self.process(attachment, chat_has_images)?;
        for item in &mut items {
            match allowance.as_mut() {
                Some(allowance) => item.lease = Some(allowance.spend(item.bytes())?),
                // Tokens are only being counted, so no spectrogram is kept.
                None => item.spectrogram = Vec::new(),
            }
        }
        let processed =
            Rc::new(ProcessedAttachment { replacement, items: items.into_iter().map(Arc::new).collect() });
        let entry =
            CacheEntry { attachment: attachment.clone(), chat_has_images, processed: Rc::clone(&processed) };
        self.entries.borrow_mut().push(entry);
        Ok(processed)
    }

    fn process(&self, attachment: &Attachment, chat_has_images: bool) -> Result<ProcessedInput> {
        match attachment {
            Attachment::Image(input) => match &self.processor.image {
                Some(image) => {
                    with_decoded_image(input, self.decode_mode, |decoded| image.processor.process(decoded))
                }
                None if self.processor.audio.is_none() => {
                    Err(Error::argument("image", "this model reads only text; use a vision model"))
                }
                None => Err(Error::argument("image", "this model cannot see; use a vision model")),
            },
            Attachment::Audio(input) => match &self.processor.audio {
                Some(audio) => audio.processor.process(&decode_audio(input)?, chat_has_images),
                None if !cfg!(feature = "audio") => Err(missing_feature_error("audio", "recordings")),
                None => Err(Error::argument("audio", "this model cannot hear; use one such as Voxtral")),
            },
        }
    }
}

/// The processed attachments of one chat.
pub(crate) struct ChatAttachments<'a> {
    processor: &'a MultimodalProcessor,
    /// The images and the recordings, each in the chat's order.
    by_modality: [Vec<Rc<ProcessedAttachment>>; 2],
}

/// A chat's attachments of one modality.
struct ModalityAttachments<'a> {
    format: &'static PlaceholderFormat,
    plural_name: &'static str,
    attachments: &'a [Rc<ProcessedAttachment>],
}

impl ChatAttachments<'_> {
    /// What replaces the markers of each modality that the model takes.
    pub fn expansions(&self, tokenizer: &Tokenizer, vocab_size: usize) -> Vec<PlaceholderExpansions<'_>> {
        let mut expansions = Vec::new();
        for ModalityAttachments { format, plural_name, attachments } in self.modalities() {
            // Some tokenizers lack the placeholder, and some models have no logit for it. Any token can stand in.
            let placeholder_id = tokenizer
                .token_to_id(format.placeholder)
                .filter(|&id| (id as usize) < vocab_size)
                .unwrap_or(0);
            let replacements = attachments.iter().map(|attachment| attachment.replacement.as_str()).collect();
            expansions.push(PlaceholderExpansions { format, placeholder_id, replacements, plural_name });
        }
        expansions
    }

    /// Places every item in the prompt. `placeholder_positions` has a list for each of [`Self::expansions`].
    pub fn prompt_metadata(&self, placeholder_positions: &[Vec<usize>]) -> PromptMetadata {
        let attention = self.processor.image.as_ref().map(|image| image.architecture.image_attention);
        let mut metadata = PromptMetadata {
            uses_cross_attention: attention == Some(ImageAttention::CrossAttention),
            ..PromptMetadata::default()
        };
        for (modality, positions) in self.modalities().zip(placeholder_positions) {
            // Each item starts at the first placeholder after the end of the one before.
            let mut end = 0;
            for item in modality.attachments.iter().flat_map(|attachment| &attachment.items) {
                let start = positions[positions.partition_point(|&position| position < end)];
                end = start + item.num_tokens();
                metadata.multimodal_items.push((start, Arc::clone(item)));
                if attention == Some(ImageAttention::Bidirectional) && !item.is_audio() {
                    metadata.bidirectional_spans.push(start..end);
                }
            }
        }
        metadata.multimodal_items.sort_by_key(|(start, _)| *start);
        metadata
    }

    /// The modalities that the model takes.
    fn modalities(&self) -> impl Iterator<Item = ModalityAttachments<'_>> {
        let all = self
            .processor
            .placeholder_formats()
            .into_iter()
            .zip(["images", "recordings"])
            .zip(&self.by_modality);
        all.filter_map(|((format, plural_name), attachments)| {
            Some(ModalityAttachments { format: format?, plural_name, attachments })
        })
    }
}
