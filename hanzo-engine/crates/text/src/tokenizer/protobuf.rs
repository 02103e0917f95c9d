//! Just enough of the protocol buffer wire format to read SentencePiece's `tokenizer.model`.

// The wire types, which are the low three bits of a field's key.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// The fields of one protocol buffer message, each with its number.
pub(super) struct Message<'a>(Vec<(u64, Field<'a>)>);

enum Field<'a> {
    Integer(u64),
    /// A string, a message or a float.
    Bytes(&'a [u8]),
}

impl<'a> Message<'a> {
    /// Returns `None` if the bytes are malformed or cut short.
    pub fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = varint(&mut bytes)?;
            let field = match key & 7 {
                VARINT => Field::Integer(varint(&mut bytes)?),
                FIXED_64 => Field::Bytes(bytes.split_off(..8)?),
                LENGTH_DELIMITED => {
                    let len = usize::try_from(varint(&mut bytes)?).ok()?;
                    Field::Bytes(bytes.split_off(..len)?)
                }
                FIXED_32 => Field::Bytes(bytes.split_off(..4)?),
                _ => return None,
            };
            fields.push((key >> 3, field));
        }
        Some(Self(fields))
    }

    pub fn repeated(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter_map(move |(field_number, field)| match field {
            Field::Bytes(bytes) if *field_number == number => Some(*bytes),
            _ => None,
        })
    }

    /// The last value of a field, or nothing if it is absent.
    pub fn bytes(&self, number: u64) -> &'a [u8] {
        self.repeated(number).last().unwrap_or_default()
    }

    pub fn integer(&self, number: u64, default: u64) -> u64 {
        match self.0.iter().rfind(|(field_number, _)| *field_number == number) {
            Some((_, Field::Integer(value))) => *value,
            _ => default,
        }
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
