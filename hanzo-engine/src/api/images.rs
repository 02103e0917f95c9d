//! From the images of a chat to tiles, and their places in its prompt.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use crate::models::vision::{Architecture, Cut};
use crate::picture::Tile;
use crate::runner::Sight;
use crate::step::Outline;
use crate::text::Expansions;
use crate::{Error, Image, Result, TextMessages, Tokenizer, media};

/// Reads each image of a request once, however often its chat is shortened and tried again.
pub(super) struct Cuts<'a> {
    sight: Option<&'a Sight>,
    known: RefCell<Vec<(Image, Rc<CutImage>)>>,
}

struct CutImage {
    text: String,
    tiles: Vec<Arc<Tile>>,
}

/// The images of one chat, in order.
pub(super) struct ChatImages {
    architecture: &'static Architecture,
    images: Vec<Rc<CutImage>>,
}

impl<'a> Cuts<'a> {
    pub fn new(sight: Option<&'a Sight>) -> Self {
        Self { sight, known: RefCell::default() }
    }

    /// `None` if there is no image. Reading starts from the newest, and stops once `context` is full.
    pub fn of(&self, chat: &TextMessages, context: Option<usize>) -> Result<Option<ChatImages>> {
        if chat.images().next().is_none() {
            return Ok(None);
        }
        let sight = self
            .sight
            .ok_or_else(|| Error::argument("image", "this model reads only text; use a vision model"))?;
        crate::text::validate_chat(chat)?;
        let (mut images, mut tokens) = (Vec::new(), 0);
        for image in chat.images().rev() {
            let cut = self.cut(image, sight)?;
            tokens += cut.tiles.iter().map(|tile| tile.tokens()).sum::<usize>();
            if let Some(context) = context.filter(|&context| tokens >= context) {
                return Err(Error::PromptTooLong { tokens, counted_all: false, context });
            }
            images.insert(0, cut);
        }
        Ok(Some(ChatImages { architecture: sight.architecture, images }))
    }

    fn cut(&self, image: &Image, sight: &Sight) -> Result<Rc<CutImage>> {
        if let Some((_, cut)) = self.known.borrow().iter().find(|(known, _)| Arc::ptr_eq(&known.0, &image.0))
        {
            return Ok(Rc::clone(cut));
        }
        let Cut { text, tiles } = media::with_picture(image, &sight.cut)?;
        let cut = Rc::new(CutImage { text, tiles: tiles.into_iter().map(Arc::new).collect() });
        self.known.borrow_mut().push((image.clone(), Rc::clone(&cut)));
        Ok(cut)
    }
}

impl ChatImages {
    pub fn expansions(&self, tokenizer: &Tokenizer, vocab_size: usize) -> Expansions<'_> {
        let Architecture { marker, placeholder, .. } = *self.architecture;
        // Some GGUF files leave it out, or have no embedding for it.
        let placeholder_id = tokenizer.id(placeholder).filter(|&id| (id as usize) < vocab_size).unwrap_or(0);
        Expansions {
            marker,
            placeholder,
            placeholder_id,
            texts: self.images.iter().map(|image| &*image.text).collect(),
        }
    }

    /// `placeholders` has the position of each of the tiles' tokens.
    pub fn outline(&self, mut placeholders: &[usize]) -> Outline {
        let mut outline = Outline::default();
        for tile in self.images.iter().flat_map(|image| &image.tiles) {
            let start = placeholders[0];
            outline.tiles.push((start, Arc::clone(tile)));
            outline.together.extend(self.architecture.sees_whole_tiles.then(|| start..start + tile.tokens()));
            placeholders = &placeholders[tile.tokens()..];
        }
        outline
    }
}
