//! From the images and recordings of a chat to tiles, and their places in its prompt.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use crate::budget::TileAllowance;
use crate::media::Detail;
use crate::models::senses::Cut;
use crate::models::vision::Gaze;
use crate::picture::Tile;
use crate::request::Attachment;
use crate::runner::Senses;
use crate::step::Outline;
use crate::text::Expansions;
use crate::{Error, Result, TextMessages, Tokenizer, cancel, media};

/// Reads each attachment of a request once, however often its chat is shortened and tried again.
pub(super) struct Cuts<'a> {
    senses: &'a Senses,
    detail: Detail,
    /// Taken when the first attachment is read.
    allowance: RefCell<Option<TileAllowance>>,
    /// Each with whether its chat had images, which some models' hearing depends on.
    known: RefCell<Vec<(Attachment, bool, Rc<Piece>)>>,
}

struct Piece {
    text: String,
    tiles: Vec<Arc<Tile>>,
}

/// Those of one chat.
pub(super) struct Attached<'a> {
    senses: &'a Senses,
    /// For each sense, in order.
    pieces: [Vec<Rc<Piece>>; 2],
}

impl<'a> Cuts<'a> {
    pub fn new(senses: &'a Senses) -> Self {
        Self { senses, detail: Detail::Pixels, allowance: RefCell::default(), known: RefCell::default() }
    }

    /// For a prompt whose tokens are wanted, and which will not be run. No image is decoded.
    pub fn for_counting(senses: &'a Senses) -> Self {
        Self { detail: Detail::Size, ..Self::new(senses) }
    }

    /// Reading starts from the newest, and stops once `context` is full.
    pub fn of(&self, chat: &TextMessages, context: Option<usize>) -> Result<Attached<'a>> {
        let (mut pieces, mut tokens) = ([Vec::new(), Vec::new()], 0);
        let has_images = chat.attachments().any(|attachment| matches!(attachment, Attachment::Image(_)));
        if chat.attachments().next().is_some() {
            crate::text::validate_chat(chat)?;
        }
        for attachment in chat.attachments().rev() {
            let piece = self.cut(attachment, has_images)?;
            tokens += piece.tiles.iter().map(|tile| tile.tokens()).sum::<usize>();
            if let Some(context) = context.filter(|&context| tokens >= context) {
                return Err(Error::PromptTooLong { tokens, counted_all: false, context });
            }
            pieces[attachment.sense()].insert(0, piece);
        }
        Ok(Attached { senses: self.senses, pieces })
    }

    fn cut(&self, attachment: &Attachment, has_images: bool) -> Result<Rc<Piece>> {
        let is_same = |(known, beside, _): &&(Attachment, bool, _)| {
            known.is_clone_of(attachment) && *beside == has_images
        };
        if let Some((.., piece)) = self.known.borrow().iter().find(is_same) {
            return Ok(Rc::clone(piece));
        }
        cancel::check()?;
        let mut allowance = self.allowance.borrow_mut();
        if self.detail == Detail::Pixels && allowance.is_none() {
            *allowance = Some(TileAllowance::wait()?);
        }
        let Cut { text, mut tiles } = match (attachment, self.senses) {
            (Attachment::Image(image), Senses { sight: Some((_, cut)), .. }) => {
                media::with_picture(image, self.detail, cut)?
            }
            (Attachment::Audio(audio), Senses { hearing: Some((_, cut)), .. }) => {
                cut(&media::samples_of(audio)?, has_images)?
            }
            (Attachment::Image(_), Senses { hearing: None, .. }) => {
                return Err(Error::argument("image", "this model reads only text; use a vision model"));
            }
            (Attachment::Image(_), _) => {
                return Err(Error::argument("image", "this model cannot see; use a vision model"));
            }
            (Attachment::Audio(_), _) if !cfg!(feature = "audio") => {
                return Err(media::lacks_feature("audio", "recordings"));
            }
            (Attachment::Audio(_), _) => {
                return Err(Error::argument("audio", "this model cannot hear; use one such as Voxtral"));
            }
        };
        for tile in &mut tiles {
            match allowance.as_mut() {
                Some(allowance) => tile.lease = Some(allowance.spend(tile.bytes())?),
                None => tile.frames = Vec::new(),
            }
        }
        let piece = Rc::new(Piece { text, tiles: tiles.into_iter().map(Arc::new).collect() });
        self.known.borrow_mut().push((attachment.clone(), has_images, Rc::clone(&piece)));
        Ok(piece)
    }
}

impl Attached<'_> {
    /// For each sense that the model has.
    pub fn expansions(&self, tokenizer: &Tokenizer, vocab_size: usize) -> Vec<Expansions<'_>> {
        let all = self.senses.markups().into_iter().zip(&self.pieces).zip(["images", "recordings"]);
        let own = all.filter_map(|((markup, pieces), plural)| {
            // Some models' files leave it out, or have no logit for it.
            let placeholder_id =
                tokenizer.id(markup?.placeholder).filter(|&id| (id as usize) < vocab_size).unwrap_or(0);
            Some(Expansions {
                markup: markup?,
                placeholder_id,
                texts: pieces.iter().map(|piece| &*piece.text).collect(),
                plural,
            })
        });
        own.collect()
    }

    /// Is given the positions of the placeholders of each of those senses.
    pub fn outline(&self, placeholders: &[Vec<usize>]) -> Outline {
        let gaze = self.senses.sight.as_ref().map(|(architecture, _)| architecture.gaze);
        let mut outline = Outline { sees_all_tiles: gaze == Some(Gaze::Across), ..Outline::default() };
        let own = self.senses.markups().into_iter().zip(&self.pieces).filter(|(markup, _)| markup.is_some());
        for ((_, pieces), placeholders) in own.zip(placeholders) {
            let mut end = 0;
            for tile in pieces.iter().flat_map(|piece| &piece.tiles) {
                let start = placeholders[placeholders.partition_point(|&position| position < end)];
                end = start + tile.tokens();
                outline.tiles.push((start, Arc::clone(tile)));
                outline.together.extend((gaze == Some(Gaze::WholeTiles)).then_some(start..end));
            }
        }
        outline.tiles.sort_by_key(|(start, _)| *start);
        outline
    }
}
