//! Reads the pickle of a state dict as data.
//!
//! A pickle is a program for a stack machine, which may import and call any Python function. Nothing is imported or
//! called here: the few functions that `torch.save` names are recognized, and any other is an error.

use std::collections::HashMap;

use super::opcode;

/// A checkpoint has about twenty objects for each tensor.
const MAX_OBJECTS: usize = 1 << 21;
const MAX_DIMENSIONS: usize = 8;
const MAX_TEXT_BYTES: usize = 1024;

/// PyTorch's storage classes, with safetensors' names for their types, and the bytes of an element.
const STORAGES: [(&str, &str, u64); 10] = [
    ("FloatStorage", "F32", 4),
    ("HalfStorage", "F16", 2),
    ("BFloat16Storage", "BF16", 2),
    ("DoubleStorage", "F64", 8),
    ("LongStorage", "I64", 8),
    ("IntStorage", "I32", 4),
    ("ShortStorage", "I16", 2),
    ("CharStorage", "I8", 1),
    ("ByteStorage", "U8", 1),
    ("BoolStorage", "BOOL", 1),
];

pub(super) enum PickleError {
    Damaged,
    /// The pickle has a feature, named here, that a plain state dict does not.
    Unsupported(String),
}

type Result<T> = std::result::Result<T, PickleError>;

/// A run of elements that the file stores outside the pickle, and that tensors are views of.
#[derive(Clone, Copy)]
pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub type_name: &'static str,
    pub element_bytes: u64,
    pub elements: usize,
}

/// A tensor, as a strided view of a storage. `start` and `strides` count elements.
pub(super) struct TensorView<'a> {
    pub storage: Storage<'a>,
    pub start: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// An object's place in [`Pickle::objects`]. Objects refer to each other by index, which makes sharing and cycles harmless.
type ObjectId = usize;

enum Object<'a> {
    /// A value that no tensor depends on, such as `None` or a float.
    Other,
    Integer(i64),
    Text(&'a str),
    /// A tuple or a list.
    Sequence(Vec<ObjectId>),
    /// Each key, followed by its value.
    Dict(Vec<ObjectId>),
    /// The name of a Python class or function.
    Global {
        module: &'a str,
        name: &'a str,
    },
    Storage(Storage<'a>),
    /// A tensor, as the tuple of arguments that would rebuild it.
    Tensor(ObjectId),
}

/// The stack machine. Once the pickle has been read, its result is on top of the stack.
#[derive(Default)]
pub(super) struct Pickle<'a> {
    /// The bytes that have not been read. In the end, those after the pickle.
    pub rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<ObjectId>,
    /// The heights of the stack at which open collections start.
    marks: Vec<usize>,
    memo: HashMap<usize, ObjectId>,
}

impl<'a> Pickle<'a> {
    /// Reads the pickle at the start of `bytes`.
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut pickle = Self { rest: bytes, ..Self::default() };
        for _ in 0..4 * MAX_OBJECTS {
            match pickle.take(1)?[0] {
                opcode::STOP => return Ok(pickle),
                _ if pickle.objects.len() > MAX_OBJECTS => break,
                instruction => pickle.execute(instruction)?,
            }
        }
        Err(PickleError::Unsupported(format!("more than {MAX_OBJECTS} objects")))
    }

    /// The tensors of the dict that the pickle holds, by name.
    pub fn state_dict(&self) -> Result<Vec<(&'a str, TensorView<'a>)>> {
        let unsupported = || PickleError::Unsupported("something other than a dict of tensors".into());
        let Object::Dict(entries) = &self.objects[self.top()?] else { return Err(unsupported()) };
        let (pairs, _) = entries.as_chunks();
        let mut tensors = Vec::new();
        for &[key, value] in pairs {
            let Object::Tensor(arguments) = self.objects[value] else { return Err(unsupported()) };
            tensors.push((self.text(key)?, self.view(arguments)?));
        }
        Ok(tensors)
    }

    /// The strings of the list that the pickle holds.
    pub fn string_list(&self) -> Result<Vec<&'a str>> {
        self.sequence(self.top()?)?.iter().map(|&id| self.text(id)).collect()
    }

    fn execute(&mut self, instruction: u8) -> Result<()> {
        use opcode::*;

        match instruction {
            PROTO => self.skip(1)?,
            FRAME => self.skip(8)?,
            MARK => self.marks.push(self.stack.len()),
            BINPUT | LONG_BINPUT => {
                let key = self.unsigned(if instruction == BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            MEMOIZE => {
                self.memo.insert(self.memo.len(), self.top()?);
            }
            BINGET | LONG_BINGET => {
                let key = self.unsigned(if instruction == BINGET { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(PickleError::Damaged)?);
            }
            APPEND | SETITEM => {
                let items = self.pop_many(if instruction == APPEND { 1 } else { 2 })?;
                self.extend_top(items)?;
            }
            APPENDS | SETITEMS => {
                let items = self.pop_to_mark()?;
                self.extend_top(items)?;
            }
            // This gives a state dict its `_metadata`, which has only the versions of modules.
            BUILD => {
                self.pop()?;
            }
            _ => {
                let object = self.make_object(instruction)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(())
    }

    /// Executes an instruction that pushes a new object, and returns that object.
    fn make_object(&mut self, instruction: u8) -> Result<Object<'a>> {
        use opcode::*;

        Ok(match instruction {
            NONE | NEWTRUE | NEWFALSE => Object::Other,
            BINFLOAT => {
                self.skip(8)?;
                Object::Other
            }
            BININT1 => Object::Integer(self.unsigned(1)? as i64),
            BININT2 => Object::Integer(self.unsigned(2)? as i64),
            BININT => Object::Integer((self.unsigned(4)? as i32).into()),
            LONG1 => self.long()?,
            BINUNICODE | BINSTRING => Object::Text(self.counted_text(4)?),
            SHORT_BINUNICODE | SHORT_BINSTRING => Object::Text(self.counted_text(1)?),
            EMPTY_TUPLE | EMPTY_LIST => Object::Sequence(Vec::new()),
            EMPTY_DICT => Object::Dict(Vec::new()),
            TUPLE1 => Object::Sequence(self.pop_many(1)?),
            TUPLE2 => Object::Sequence(self.pop_many(2)?),
            TUPLE3 => Object::Sequence(self.pop_many(3)?),
            TUPLE => Object::Sequence(self.pop_to_mark()?),
            GLOBAL => Object::Global { module: self.line()?, name: self.line()? },
            STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                Object::Global { module: self.text(module)?, name: self.text(name)? }
            }
            BINPERSID => self.storage()?,
            REDUCE | NEWOBJ => self.call()?,
            other => return Err(PickleError::Unsupported(format!("the opcode {other:#04x}"))),
        })
    }

    /// Pops a function and its arguments, and returns what the call stands for.
    fn call(&mut self) -> Result<Object<'a>> {
        let arguments = self.pop()?;
        let function = self.pop()?;
        let Object::Global { module, name } = self.objects[function] else {
            return Err(PickleError::Damaged);
        };
        let first = self.sequence(arguments)?.first().map(|&first| &self.objects[first]);
        match (module, name, first) {
            ("collections", "OrderedDict", None) => Ok(Object::Dict(Vec::new())),
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2", _) => Ok(Object::Tensor(arguments)),
            ("torch._utils", "_rebuild_parameter", Some(&Object::Tensor(data))) => Ok(Object::Tensor(data)),
            _ => Err(PickleError::Unsupported(format!("a call of `{module}.{name}`"))),
        }
    }

    /// Pops a persistent id, which is the tuple `("storage", class, key, device, elements)`.
    fn storage(&mut self) -> Result<Object<'a>> {
        let id = self.pop()?;
        let &[_, class, key, _device, elements, ref slice @ ..] = self.sequence(id)? else {
            return Err(PickleError::Damaged);
        };
        if slice.iter().any(|&id| !matches!(self.objects[id], Object::Other)) {
            return Err(PickleError::Unsupported("a slice of a storage".into()));
        }
        let Object::Global { module, name } = self.objects[class] else { return Err(PickleError::Damaged) };
        let Some(&(_, type_name, element_bytes)) = STORAGES.iter().find(|(class, ..)| *class == name) else {
            return Err(PickleError::Unsupported(format!("a storage of type `{module}.{name}`")));
        };
        Ok(Object::Storage(Storage {
            key: self.text(key)?,
            type_name,
            element_bytes,
            elements: self.size(elements)?,
        }))
    }

    /// Reads the arguments of `_rebuild_tensor`.
    fn view(&self, arguments: ObjectId) -> Result<TensorView<'a>> {
        let &[storage, start, shape, strides, ..] = self.sequence(arguments)? else {
            return Err(PickleError::Damaged);
        };
        let shape = self.sequence(shape)?;
        let strides = self.sequence(strides)?;
        let sizes = |ids: &[ObjectId]| ids.iter().map(|&id| self.size(id)).collect::<Result<_>>();
        match self.objects[storage] {
            Object::Storage(storage) if shape.len() == strides.len() && shape.len() <= MAX_DIMENSIONS => {
                Ok(TensorView {
                    storage,
                    start: self.size(start)?,
                    shape: sizes(shape)?,
                    strides: sizes(strides)?,
                })
            }
            _ => Err(PickleError::Damaged),
        }
    }

    /// Adds `items` to the list or dict on top of the stack.
    fn extend_top(&mut self, items: Vec<ObjectId>) -> Result<()> {
        let target = self.top()?;
        match &mut self.objects[target] {
            Object::Sequence(contents) | Object::Dict(contents) => contents.extend(items),
            _ => return Err(PickleError::Damaged),
        }
        Ok(())
    }

    fn top(&self) -> Result<ObjectId> {
        self.stack.last().copied().ok_or(PickleError::Damaged)
    }

    fn pop(&mut self) -> Result<ObjectId> {
        self.stack.pop().ok_or(PickleError::Damaged)
    }

    /// Pops `count` objects, and returns them in the order in which they were pushed.
    fn pop_many(&mut self, count: usize) -> Result<Vec<ObjectId>> {
        let start = self.stack.len().checked_sub(count).ok_or(PickleError::Damaged)?;
        Ok(self.stack.split_off(start))
    }

    /// Pops all that was pushed since the last mark.
    fn pop_to_mark(&mut self) -> Result<Vec<ObjectId>> {
        let mark = self.marks.pop().ok_or(PickleError::Damaged)?;
        self.pop_many(self.stack.len().checked_sub(mark).ok_or(PickleError::Damaged)?)
    }

    fn sequence(&self, id: ObjectId) -> Result<&[ObjectId]> {
        if let Object::Sequence(items) = &self.objects[id] { Ok(items) } else { Err(PickleError::Damaged) }
    }

    fn text(&self, id: ObjectId) -> Result<&'a str> {
        if let Object::Text(text) = self.objects[id] { Ok(text) } else { Err(PickleError::Damaged) }
    }

    fn size(&self, id: ObjectId) -> Result<usize> {
        if let Object::Integer(size @ 0..) = self.objects[id] {
            Ok(size as usize)
        } else {
            Err(PickleError::Damaged)
        }
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or(PickleError::Damaged)
    }

    fn skip(&mut self, len: usize) -> Result<()> {
        self.take(len).map(drop)
    }

    /// Reads a little-endian number of `len` bytes.
    fn unsigned(&mut self, len: usize) -> Result<usize> {
        Ok(self.take(len)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Reads an integer of any length. One that is negative or very large cannot be a size, so its value is not kept.
    fn long(&mut self) -> Result<Object<'a>> {
        let len = self.unsigned(1)?;
        let is_negative = self.rest.get(len.saturating_sub(1)).is_some_and(|last| last & 0x80 != 0);
        if len > size_of::<i64>() || (len > 0 && is_negative) {
            self.skip(len)?;
            return Ok(Object::Other);
        }
        Ok(Object::Integer(self.unsigned(len)? as i64))
    }

    /// Reads a string that follows its length, which has `count_bytes` bytes.
    fn counted_text(&mut self, count_bytes: usize) -> Result<&'a str> {
        let len = self.unsigned(count_bytes)?;
        as_text(self.take(len)?)
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(PickleError::Damaged)?;
        as_text(&self.take(len + 1)?[..len])
    }
}

fn as_text(bytes: &[u8]) -> Result<&str> {
    if bytes.len() > MAX_TEXT_BYTES {
        return Err(PickleError::Unsupported(format!("a text of more than {MAX_TEXT_BYTES} bytes")));
    }
    std::str::from_utf8(bytes).or(Err(PickleError::Damaged))
}
