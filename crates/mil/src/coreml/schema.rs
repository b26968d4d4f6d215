//! The parts of Core ML's protobuf schema that an ML program needs, with Apple's field numbers.
//! Each arm of a `oneof` is an optional field here, which is the same on the wire. A message
//! that only wraps one other value is a tuple struct.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub struct Model {
    #[prost(int32, tag = "1")]
    pub specification_version: i32,
    #[prost(message, required, tag = "2")]
    pub description: ModelDescription,
    #[prost(message, required, tag = "502")]
    pub ml_program: Program,
}

#[derive(Message)]
pub struct ModelDescription {
    #[prost(message, repeated, tag = "1")]
    pub input: Vec<FeatureDescription>,
    #[prost(message, repeated, tag = "10")]
    pub output: Vec<FeatureDescription>,
    #[prost(message, required, tag = "100")]
    pub metadata: Metadata,
}

#[derive(Message)]
pub struct Metadata {
    #[prost(btree_map = "string, string", tag = "100")]
    pub user_defined: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct FeatureDescription {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "3")]
    pub ty: FeatureType,
}

#[derive(Message)]
pub struct FeatureType(#[prost(message, required, tag = "5")] pub ArrayFeatureType);

#[derive(Message)]
pub struct ArrayFeatureType {
    #[prost(int64, repeated, tag = "1")]
    pub shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
}

#[derive(Message)]
pub struct Program {
    #[prost(int64, tag = "1")]
    pub version: i64,
    #[prost(btree_map = "string, message", tag = "2")]
    pub functions: BTreeMap<String, Function>,
}

#[derive(PartialEq, Message)]
pub struct Function {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<NamedValueType>,
    #[prost(string, tag = "2")]
    pub opset: String,
    #[prost(btree_map = "string, message", tag = "3")]
    pub block_specializations: BTreeMap<String, Block>,
}

#[derive(PartialEq, Message)]
pub struct Block {
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    pub operations: Vec<Operation>,
}

#[derive(PartialEq, Message)]
pub struct Operation {
    #[prost(string, tag = "1")]
    pub op: String,
    #[prost(btree_map = "string, message", tag = "2")]
    pub inputs: BTreeMap<String, Argument>,
    #[prost(message, repeated, tag = "3")]
    pub outputs: Vec<NamedValueType>,
    #[prost(btree_map = "string, message", tag = "5")]
    pub attributes: BTreeMap<String, Value>,
}

#[derive(PartialEq, Message)]
pub struct Argument(#[prost(message, repeated, tag = "1")] pub Vec<Binding>);

#[derive(PartialEq, Message)]
pub struct Binding {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "2")]
    pub value: Option<Value>,
}

#[derive(PartialEq, Message)]
pub struct NamedValueType {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub ty: ValueType,
}

#[derive(PartialEq, Message)]
pub struct ValueType(#[prost(message, required, tag = "1")] pub TensorType);

#[derive(PartialEq, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub data_type: i32,
    #[prost(int64, tag = "2")]
    pub rank: i64,
    #[prost(message, repeated, tag = "3")]
    pub dimensions: Vec<Dimension>,
}

#[derive(PartialEq, Message)]
pub struct Dimension(#[prost(message, required, tag = "1")] pub ConstantDimension);

#[derive(PartialEq, Message)]
pub struct ConstantDimension(#[prost(uint64, tag = "1")] pub u64);

#[derive(PartialEq, Message)]
pub struct Value {
    #[prost(message, required, tag = "2")]
    pub ty: ValueType,
    #[prost(message, optional, tag = "3")]
    pub immediate: Option<ImmediateValue>,
    #[prost(message, optional, tag = "5")]
    pub blob_file: Option<BlobFileValue>,
}

#[derive(PartialEq, Message)]
pub struct BlobFileValue {
    #[prost(string, tag = "1")]
    pub file_name: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
}

#[derive(PartialEq, Message)]
pub struct ImmediateValue(#[prost(message, required, tag = "1")] pub TensorValue);

#[derive(PartialEq, Message)]
pub struct TensorValue {
    #[prost(message, optional, tag = "1")]
    pub floats: Option<Floats>,
    #[prost(message, optional, tag = "2")]
    pub ints: Option<Ints>,
    #[prost(message, optional, tag = "3")]
    pub bools: Option<Bools>,
    #[prost(message, optional, tag = "4")]
    pub strings: Option<Strings>,
    #[prost(message, optional, tag = "7")]
    pub bytes: Option<Bytes>,
}

#[derive(PartialEq, Message)]
pub struct Floats(#[prost(float, repeated, tag = "1")] pub Vec<f32>);

#[derive(PartialEq, Message)]
pub struct Ints(#[prost(int32, repeated, tag = "1")] pub Vec<i32>);

#[derive(PartialEq, Message)]
pub struct Bools(#[prost(bool, repeated, tag = "1")] pub Vec<bool>);

#[derive(PartialEq, Message)]
pub struct Strings(#[prost(string, repeated, tag = "1")] pub Vec<String>);

#[derive(PartialEq, Message)]
pub struct Bytes(#[prost(bytes = "vec", tag = "1")] pub Vec<u8>);
