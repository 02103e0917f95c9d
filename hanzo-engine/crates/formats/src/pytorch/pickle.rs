//! Reads the pickle of a state dict as data.
//!
//! A pickle is a program for a stack machine, which may import and call any Python function. Nothing is imported or
//! called here: the few functions that `torch.save` names are recognized, and any other is an error.

use std::collections::HashMap;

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

pub(super) enum Fault {
    Damaged,
    /// It has something, which this names, that is no part of a plain state dict.
    Unsupported(String),
}

type Result<T> = std::result::Result<T, Fault>;

/// A run of elements that the file stores outside the pickle, and that tensors are views of.
#[derive(Clone, Copy)]
pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub type_name: &'static str,
    pub element_bytes: u64,
    pub elements: usize,
}

pub(super) struct View<'a> {
    pub storage: Storage<'a>,
    pub start: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// An object's place in [`Pickle::objects`]. Objects refer to each other so, which makes sharing and cycles harmless.
type Id = usize;

enum Object<'a> {
    /// One whose value no tensor depends on.
    Other,
    Integer(i64),
    Text(&'a str),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Each key, followed by its value.
    Dict(Vec<Id>),
    Global {
        module: &'a str,
        name: &'a str,
    },
    Storage(Storage<'a>),
    /// The arguments that would rebuild it.
    Tensor(Id),
}

#[derive(Default)]
pub(super) struct Pickle<'a> {
    /// The bytes that have not been read. In the end, those after the pickle.
    pub rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The heights of the stack at which open collections start.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Pickle<'a> {
    /// Reads the pickle at the start of `bytes`.
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        const STOP: u8 = b'.';
        let mut pickle = Self { rest: bytes, ..Self::default() };
        for _ in 0..4 * MAX_OBJECTS {
            match pickle.take(1)?[0] {
                STOP => return Ok(pickle),
                _ if pickle.objects.len() > MAX_OBJECTS => break,
                opcode => pickle.execute(opcode)?,
            }
        }
        Err(Fault::Unsupported(format!("more than {MAX_OBJECTS} objects")))
    }

    /// The tensors of the dict that it holds, by name.
    pub fn state_dict(&self) -> Result<Vec<(&'a str, View<'a>)>> {
        let unsupported = || Fault::Unsupported("something other than a dict of tensors".into());
        let Object::Dict(entries) = &self.objects[self.top()?] else { return Err(unsupported()) };
        let entry = |&[key, value]: &[Id; 2]| match self.objects[value] {
            Object::Tensor(arguments) => Ok((self.text(key)?, self.view(arguments)?)),
            _ => Err(unsupported()),
        };
        entries.as_chunks().0.iter().map(entry).collect()
    }

    /// The texts of the list that it holds.
    pub fn texts(&self) -> Result<Vec<&'a str>> {
        self.sequence(self.top()?)?.iter().map(|&id| self.text(id)).collect()
    }

    /// The comments give the opcodes' names in Python's `pickletools`.
    fn execute(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                return Ok(());
            }
            b'q' | b'r' | 0x94 => return self.remember(opcode), // BINPUT, LONG_BINPUT, MEMOIZE
            b'h' | b'j' => return self.recall(opcode),          // BINGET, LONG_BINGET
            b'a' => return self.extend(self.height_less(1)?),   // APPEND
            b's' => return self.extend(self.height_less(2)?),   // SETITEM
            b'e' | b'u' => {
                let start = self.marks.pop().ok_or(Fault::Damaged)?; // APPENDS, SETITEMS
                return self.extend(start);
            }
            // BUILD gives a state dict its `_metadata`, which has only the versions of modules.
            b'b' => return self.pop().map(drop),
            b'N' | 0x88 | 0x89 => Object::Other, // NONE, NEWTRUE, NEWFALSE
            b'G' => self.take(8).map(|_| Object::Other)?, // BINFLOAT
            b'K' => Object::Integer(self.unsigned(1)? as i64), // BININT1
            b'M' => Object::Integer(self.unsigned(2)? as i64), // BININT2
            b'J' => Object::Integer((self.unsigned(4)? as i32).into()), // BININT
            0x8a => self.long()?,                // LONG1
            b'X' | b'T' => Object::Text(self.counted_text(4)?), // BINUNICODE, BINSTRING
            0x8c | b'U' => Object::Text(self.counted_text(1)?), // SHORT_BINUNICODE, SHORT_BINSTRING
            b')' | b']' => Object::Sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST
            b'}' => Object::Dict(Vec::new()),    // EMPTY_DICT
            0x85..=0x87 => {
                let start = self.height_less(usize::from(opcode - 0x84))?; // TUPLE1, TUPLE2, TUPLE3
                Object::Sequence(self.pop_from(start)?)
            }
            b't' => {
                let start = self.marks.pop().ok_or(Fault::Damaged)?; // TUPLE
                Object::Sequence(self.pop_from(start)?)
            }
            b'c' => Object::Global { module: self.line()?, name: self.line()? }, // GLOBAL
            0x93 => {
                let [name, module] = [self.pop()?, self.pop()?]; // STACK_GLOBAL
                Object::Global { module: self.text(module)?, name: self.text(name)? }
            }
            b'Q' => self.storage()?,     // BINPERSID
            b'R' | 0x81 => self.call()?, // REDUCE, NEWOBJ
            other => return Err(Fault::Unsupported(format!("the opcode {other:#04x}"))),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn call(&mut self) -> Result<Object<'a>> {
        let [arguments, function] = [self.pop()?, self.pop()?];
        let Object::Global { module, name } = self.objects[function] else { return Err(Fault::Damaged) };
        let first = self.sequence(arguments)?.first().map(|&first| &self.objects[first]);
        match (module, name, first) {
            ("collections", "OrderedDict", None) => Ok(Object::Dict(Vec::new())),
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2", _) => Ok(Object::Tensor(arguments)),
            ("torch._utils", "_rebuild_parameter", Some(&Object::Tensor(data))) => Ok(Object::Tensor(data)),
            _ => Err(Fault::Unsupported(format!("a call of `{module}.{name}`"))),
        }
    }

    fn storage(&mut self) -> Result<Object<'a>> {
        let id = self.pop()?;
        let &[_, class, key, _device, elements, ref slice @ ..] = self.sequence(id)? else {
            return Err(Fault::Damaged);
        };
        if slice.iter().any(|&id| !matches!(self.objects[id], Object::Other)) {
            return Err(Fault::Unsupported("a slice of a storage".into()));
        }
        let Object::Global { module, name } = self.objects[class] else { return Err(Fault::Damaged) };
        let Some(&(_, type_name, element_bytes)) = STORAGES.iter().find(|(own, ..)| *own == name) else {
            return Err(Fault::Unsupported(format!("a storage of type `{module}.{name}`")));
        };
        Ok(Object::Storage(Storage {
            key: self.text(key)?,
            type_name,
            element_bytes,
            elements: self.size(elements)?,
        }))
    }

    fn view(&self, arguments: Id) -> Result<View<'a>> {
        let &[storage, start, shape, strides, ..] = self.sequence(arguments)? else {
            return Err(Fault::Damaged);
        };
        let (shape, strides) = (self.sequence(shape)?, self.sequence(strides)?);
        let sizes = |ids: &[Id]| ids.iter().map(|&id| self.size(id)).collect::<Result<_>>();
        match self.objects[storage] {
            Object::Storage(storage) if shape.len() == strides.len() && shape.len() <= MAX_DIMENSIONS => {
                Ok(View { storage, start: self.size(start)?, shape: sizes(shape)?, strides: sizes(strides)? })
            }
            _ => Err(Fault::Damaged),
        }
    }

    /// Moves the stack from `start` up into the list or dict below that.
    fn extend(&mut self, start: usize) -> Result<()> {
        let (items, target) = (self.pop_from(start)?, self.top()?);
        match &mut self.objects[target] {
            Object::Sequence(known) | Object::Dict(known) => known.extend(items),
            _ => return Err(Fault::Damaged),
        }
        Ok(())
    }

    fn remember(&mut self, opcode: u8) -> Result<()> {
        let key = match opcode {
            b'q' => self.unsigned(1)?,
            b'r' => self.unsigned(4)?,
            _ => self.memo.len(),
        };
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, opcode: u8) -> Result<()> {
        let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
        self.stack.push(*self.memo.get(&key).ok_or(Fault::Damaged)?);
        Ok(())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or(Fault::Damaged)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or(Fault::Damaged)
    }

    fn height_less(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).ok_or(Fault::Damaged)
    }

    fn pop_from(&mut self, start: usize) -> Result<Vec<Id>> {
        if start > self.stack.len() { Err(Fault::Damaged) } else { Ok(self.stack.split_off(start)) }
    }

    fn sequence(&self, id: Id) -> Result<&[Id]> {
        if let Object::Sequence(items) = &self.objects[id] { Ok(items) } else { Err(Fault::Damaged) }
    }

    fn text(&self, id: Id) -> Result<&'a str> {
        if let Object::Text(text) = self.objects[id] { Ok(text) } else { Err(Fault::Damaged) }
    }

    fn size(&self, id: Id) -> Result<usize> {
        if let Object::Integer(size @ 0..) = self.objects[id] {
            Ok(size as usize)
        } else {
            Err(Fault::Damaged)
        }
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or(Fault::Damaged)
    }

    fn unsigned(&mut self, len: usize) -> Result<usize> {
        Ok(self.take(len)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// One that is negative or very large cannot be a size.
    fn long(&mut self) -> Result<Object<'a>> {
        let len = self.unsigned(1)?;
        let is_negative = self.rest.get(len.saturating_sub(1)).is_some_and(|last| last & 0x80 != 0);
        if len > size_of::<i64>() || len > 0 && is_negative {
            return self.take(len).map(|_| Object::Other);
        }
        Ok(Object::Integer(self.unsigned(len)? as i64))
    }

    fn counted_text(&mut self, count_bytes: usize) -> Result<&'a str> {
        let len = self.unsigned(count_bytes)?;
        as_text(self.take(len)?)
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(Fault::Damaged)?;
        as_text(&self.take(len + 1)?[..len])
    }
}

fn as_text(bytes: &[u8]) -> Result<&str> {
    if bytes.len() > MAX_TEXT_BYTES {
        return Err(Fault::Unsupported(format!("a text of more than {MAX_TEXT_BYTES} bytes")));
    }
    std::str::from_utf8(bytes).or(Err(Fault::Damaged))
}
