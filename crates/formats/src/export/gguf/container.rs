//! GGUF version 3: typed keys, a table of tensors, and then their data, each piece aligned.

use anetrain_disk::Output;
use half::f16;

use crate::{Error, Float, Result};

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;
/// The weights that share one scale in Q8_0.
pub(super) const BLOCK: usize = 32;

/// How a tensor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufType {
    /// As floating-point numbers.
    Float(Float),
    /// In blocks of 32 int8 codes with one f16 scale.
    Q8_0,
}

impl GgufType {
    /// Its number as a tensor's type.
    fn tensor_code(self) -> u32 {
        match self {
            Self::Float(Float::F32) => 0,
            Self::Float(Float::F16) => 1,
            Self::Float(Float::Bf16) => 30,
            Self::Q8_0 => 8,
        }
    }

    /// Its number as the type of a file that mostly holds it.
    pub(super) fn file_code(self) -> u32 {
        match self {
            Self::Float(Float::F32) => 0,
            Self::Float(Float::F16) => 1,
            Self::Float(Float::Bf16) => 32,
            Self::Q8_0 => 7,
        }
    }

    fn bytes(self, elements: usize) -> usize {
        match self {
            Self::Float(float) => elements * float.bytes(),
            Self::Q8_0 => elements / BLOCK * (2 + BLOCK),
        }
    }

    pub(super) fn write(self, name: &str, values: &[f32], output: &mut Output) -> Result<()> {
        match self {
            Self::Float(float) => crate::float::write(float, name, values, output)?,
            Self::Q8_0 => {
                for block in values.as_chunks().0 {
                    output.put(&q8_0(name, block)?)?;
                }
            }
        }
        let bytes = self.bytes(values.len());
        Ok(output.put(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])?)
    }
}

fn q8_0(name: &str, block: &[f32; BLOCK]) -> Result<[u8; 2 + BLOCK]> {
    let peak = block.iter().fold(0f32, |peak, value| peak.max(value.abs()));
    let scale = peak / 127.0;
    let stored = f16::from_f32(scale);
    if stored.is_infinite() {
        let problem = format!("{name} holds {peak}, which overflows Q8_0; use `--dtype f32`");
        return Err(Error::Refused(problem));
    }
    let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
    let mut bytes = [0; 2 + BLOCK];
    bytes[..2].copy_from_slice(&stored.to_le_bytes());
    for (code, value) in bytes[2..].iter_mut().zip(block) {
        *code = (value * inverse).round() as i8 as u8;
    }
    Ok(bytes)
}

/// Something that a key can hold.
pub(super) trait Item {
    const TYPE: u32;
    fn encode(&self, bytes: &mut Vec<u8>);
}

macro_rules! number_item {
    ($($number:ty = $code:literal),*) => {$(
        impl Item for $number {
            const TYPE: u32 = $code;
            fn encode(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}

number_item!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Item for bool {
    const TYPE: u32 = 7;
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Item for &str {
    const TYPE: u32 = 8;
    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).encode(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Item> Item for Vec<T> {
    const TYPE: u32 = 9;
    fn encode(&self, bytes: &mut Vec<u8>) {
        T::TYPE.encode(bytes);
        (self.len() as u64).encode(bytes);
        self.iter().for_each(|item| item.encode(bytes));
    }
}

/// All of a file but the tensors' data, which follows in the order of [`Header::tensor`].
#[derive(Default)]
pub(super) struct Header {
    keys: Entries,
    tensors: Entries,
    data_bytes: usize,
}

#[derive(Default)]
struct Entries {
    count: u64,
    bytes: Vec<u8>,
}

impl Entries {
    /// Starts an entry, and gives the bytes to append the rest of it to.
    fn start(&mut self, name: &str) -> &mut Vec<u8> {
        self.count += 1;
        name.encode(&mut self.bytes);
        &mut self.bytes
    }
}

impl Header {
    pub fn key<T: Item>(&mut self, key: &str, value: T) {
        let bytes = self.keys.start(key);
        T::TYPE.encode(bytes);
        value.encode(bytes);
    }

    /// `shape` is outermost first, the reverse of the file's order.
    pub fn tensor(&mut self, name: &str, shape: &[usize], ty: GgufType) {
        let bytes = self.tensors.start(name);
        (shape.len() as u32).encode(bytes);
        shape.iter().rev().for_each(|&size| (size as u64).encode(bytes));
        ty.tensor_code().encode(bytes);
        (self.data_bytes as u64).encode(bytes);
        self.data_bytes += ty.bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let mut bytes = b"GGUF".to_vec();
        VERSION.encode(&mut bytes);
        self.tensors.count.encode(&mut bytes);
        self.keys.count.encode(&mut bytes);
        bytes.extend(self.keys.bytes);
        bytes.extend(self.tensors.bytes);
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes
    }
}
