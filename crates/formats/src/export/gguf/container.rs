//! GGUF version 3: typed keys, a table of tensors, and then their data, each piece aligned.

use super::types::TensorType;

const VERSION: u32 = 3;
pub(super) const ALIGNMENT: usize = 32;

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
    pub fn tensor(&mut self, name: &str, shape: &[usize], ty: TensorType) {
        let bytes = self.tensors.start(name);
        (shape.len() as u32).encode(bytes);
        shape.iter().rev().for_each(|&size| (size as u64).encode(bytes));
        ty.code().encode(bytes);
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
