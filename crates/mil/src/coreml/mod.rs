//! Writes a program as a Core ML package, which runs through Apple's public API alone.
//! The package holds the very tree that we print, and the same bytes come out every time.

mod schema;

use std::path::Path;
use std::{fs, io};

use half::f16;
use prost::Message;

use crate::graph::Definition;
use crate::{
    DType, Data, Literal, Module, Name, Operand, Statement, Type, Variable, blob, resolve,
};

/// The identifiers only have to differ from each other, so they are fixed.
const MANIFEST: &str = r#"{
    "fileFormatVersion": "1.0.0",
    "itemInfoEntries": {
        "6d1c0a52-3b0e-4f5a-9a41-000000000001": {
            "author": "com.apple.CoreML",
            "description": "CoreML Model Specification",
            "name": "model.mlmodel",
            "path": "com.apple.CoreML/model.mlmodel"
        },
        "6d1c0a52-3b0e-4f5a-9a41-000000000002": {
            "author": "com.apple.CoreML",
            "description": "CoreML Model Weights",
            "name": "weights",
            "path": "com.apple.CoreML/weights"
        }
    },
    "rootModelIdentifier": "6d1c0a52-3b0e-4f5a-9a41-000000000001"
}
"#;

/// Fills `folder`, whose name should end in `.mlpackage`, and creates it if need be.
/// `metadata` is what an app reads under `creatorDefinedKey`.
pub fn write_package(folder: &Path, module: &Module, metadata: &[(&str, &str)]) -> io::Result<()> {
    let model = model(module, metadata)?;
    let data = folder.join("Data/com.apple.CoreML");
    fs::create_dir_all(data.join("weights"))?;
    fs::write(data.join("model.mlmodel"), model.encode_to_vec())?;
    if let Some(blob) = &module.blob {
        fs::write(data.join("weights/weight.bin"), blob)?;
    }
    fs::write(folder.join("Manifest.json"), MANIFEST)
}

fn unfit(what: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("a Core ML package cannot hold {what}"))
}

fn model(module: &Module, metadata: &[(&str, &str)]) -> io::Result<schema::Model> {
    let program = &module.program;
    let graph = resolve(program).map_err(|errors| unfit(format!("this program: {}", errors[0])))?;
    let (specification_version, opset) = match program.header.opset.text.as_str() {
        "ios16" => (7, "CoreML6"),
        "ios17" => (8, "CoreML7"),
        "ios18" => (9, "CoreML8"),
        other => return Err(unfit(format!("the opset {other}"))),
    };
    let [input, output] = [&graph.inputs, &graph.outputs]
        .map(|ports| ports.iter().map(|&port| feature(&graph[port])).collect::<io::Result<_>>());
    let user_defined = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let metadata = schema::Metadata { user_defined };

    let block = schema::Block {
        outputs: program.outputs.iter().map(|name| name.text.clone()).collect(),
        operations: program.statements.iter().map(operation).collect::<io::Result<_>>()?,
    };
    let function = schema::Function {
        inputs: program.inputs.iter().map(named_type).collect(),
        opset: opset.into(),
        block_specializations: [(opset.into(), block)].into(),
    };
    Ok(schema::Model {
        specification_version,
        description: schema::ModelDescription { input: input?, output: output?, metadata },
        ml_program: schema::Program { version: 1, functions: [("main".into(), function)].into() },
    })
}

fn feature(port: &Definition) -> io::Result<schema::FeatureDescription> {
    let name = port.name.text.clone();
    let data_type = match (port.ty.dtype, port.ty.rank()) {
        (DType::Fp16, 1..) => 0x10010,
        (DType::Fp32, 1..) => 0x10020,
        (DType::Int32, 1..) => 0x20020,
        _ => return Err(unfit(format!("the port `{name}` of {}", port.ty))),
    };
    let shape = port.ty.shape.iter().map(|&size| size as i64).collect();
    let multi_array = schema::ArrayFeatureType { shape, data_type };
    Ok(schema::FeatureDescription { name, ty: schema::FeatureType(multi_array) })
}

fn operation(statement: &Statement) -> io::Result<schema::Operation> {
    let mut operation = schema::Operation {
        op: statement.op.text.clone(),
        outputs: statement.results.iter().map(named_type).collect(),
        ..Default::default()
    };
    let by_name = |name: &Name| schema::Binding { name: Some(name.text.clone()), value: None };
    for argument in &statement.arguments {
        let arguments = match &argument.value {
            Operand::Name(name) => vec![by_name(name)],
            Operand::Tuple(names) => names.iter().map(by_name).collect(),
            Operand::Literal(literal) => {
                vec![schema::Binding { name: None, value: Some(value(literal)?) }]
            }
        };
        operation.inputs.insert(argument.key.text.clone(), schema::Argument(arguments));
    }
    for attribute in &statement.attributes {
        operation.attributes.insert(attribute.key.text.clone(), value(&attribute.value)?);
    }
    Ok(operation)
}

fn value(literal: &Literal) -> io::Result<schema::Value> {
    let mut value = schema::Value { ty: value_type(&literal.ty), ..Default::default() };
    let mut tensor = schema::TensorValue::default();
    match (&literal.data, literal.ty.dtype) {
        (Data::Blob { path, offset }, _) if path == blob::PATH => {
            value.blob_file =
                Some(schema::BlobFileValue { file_name: path.clone(), offset: *offset });
            return Ok(value);
        }
        (Data::Blob { path, .. }, _) => return Err(unfit(format!("the weight file {path:?}"))),
        (Data::Bools(all), _) => tensor.bools = Some(schema::Bools(all.clone())),
        (Data::Strings(all), _) => tensor.strings = Some(schema::Strings(all.clone())),
        (Data::Floats(all), DType::Fp16) => {
            let bytes = all.iter().flat_map(|&one| f16::from_f32(one).to_le_bytes());
            tensor.bytes = Some(schema::Bytes(bytes.collect()));
        }
        (Data::Floats(all), _) => tensor.floats = Some(schema::Floats(all.clone())),
        (Data::Ints(all), DType::Int8 | DType::Uint8) => {
            tensor.bytes = Some(schema::Bytes(all.iter().map(|&one| one as u8).collect()));
        }
        (Data::Ints(all), DType::Int16 | DType::Uint16 | DType::Int32) => {
            tensor.ints = Some(schema::Ints(all.iter().map(|&one| one as i32).collect()));
        }
        (Data::Ints(_), other) => return Err(unfit(format!("{other} outside the weight file"))),
    }
    value.immediate = Some(schema::ImmediateValue(tensor));
    Ok(value)
}

fn named_type(variable: &Variable) -> schema::NamedValueType {
    schema::NamedValueType { name: variable.name.text.clone(), ty: value_type(&variable.ty) }
}

fn value_type(ty: &Type) -> schema::ValueType {
    let data_type = match ty.dtype {
        DType::Bool => 1,
        DType::String => 2,
        DType::Fp16 => 10,
        DType::Fp32 => 11,
        DType::Int8 => 21,
        DType::Int16 => 22,
        DType::Int32 => 23,
        DType::Int4 => 25,
        DType::Uint8 => 31,
        DType::Uint16 => 32,
        DType::Uint32 => 33,
        DType::Uint64 => 34,
        DType::Uint4 => 35,
        DType::Uint2 => 36,
        DType::Uint1 => 37,
        DType::Uint6 => 38,
        DType::Uint3 => 39,
    };
    let dimension = |&size: &usize| schema::Dimension(schema::ConstantDimension(size as u64));
    let dimensions = ty.shape.iter().map(dimension).collect();
    schema::ValueType(schema::TensorType { data_type, rank: ty.rank() as i64, dimensions })
}
