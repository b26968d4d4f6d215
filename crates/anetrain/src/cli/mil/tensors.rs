//! The inputs and outputs of `mil run`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anetrain::mil::Port;
use half::{bf16, f16};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::cli::{Failure, Outcome, output};

/// Normally distributed numbers for each of `ports`. An integer is an index, so it is zero.
pub fn random_inputs(ports: &[Port], deviation: f32, seed: u64) -> Vec<Vec<f32>> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    // The Box-Muller transform.
    let mut normal = || {
        let radius = (-2.0 * (1.0 - random.random::<f32>()).ln()).sqrt();
        deviation * radius * (std::f32::consts::TAU * random.random::<f32>()).cos()
    };
    let fill = |port: &Port| {
        let elements = 0..port.shape.iter().product();
        elements.map(|_: usize| if port.dtype == "int32" { 0.0 } else { normal() }).collect()
    };
    ports.iter().map(fill).collect()
}

/// The numbers for each of `ports`, in their order.
pub fn read_inputs(path: &Path, ports: &[Port]) -> Outcome<Vec<Vec<f32>>> {
    let fail = |fault: String| Failure::new(format!("{}: {fault}", path.display()));
    let unreadable =
        |error: &dyn std::error::Error| fail(format!("{error}; give a safetensors file"));
    let bytes = fs::read(path).map_err(|error| unreadable(&error))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| unreadable(&error))?;
    let mut names = file.names();
    names.sort_unstable();
    let read = |Port { name, dtype, shape, .. }: &Port| {
        let tensor = file.tensor(name).map_err(|_| {
            fail(format!("there is no tensor `{name}` among {names:?}; add one of shape {shape:?}"))
        })?;
        let axes =
            |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let found = tensor.shape();
        if axes(found) != axes(shape) {
            return Err(fail(format!("`{name}` has shape {found:?}; make it {shape:?}")));
        }
        let values = numbers(&tensor)
            .ok_or_else(|| fail(format!("`{name}` holds {}; save it as F32", tensor.dtype())))?;
        if let Some(loss) = loss(dtype, &values) {
            output::warn(format_args!("`{name}` has values {loss}"));
        }
        Ok(values)
    };
    let inputs = ports.iter().map(read).collect::<Outcome<_>>()?;
    for spare in names.iter().filter(|name| ports.iter().all(|port| port.name != **name)) {
        output::warn(format_args!("the program has no input {spare:?}, so that tensor is unused"));
    }
    Ok(inputs)
}

/// How `values` change by more than rounding on their way through a port of type `dtype`.
fn loss(dtype: &str, values: &[f32]) -> Option<&'static str> {
    /// From here on an f32, in which every tensor is held, lacks some whole numbers.
    const INEXACT: f32 = (1 << f32::MANTISSA_DIGITS) as f32;
    let any = |is_lost: fn(f32) -> bool| values.iter().copied().any(is_lost);
    match dtype {
        "fp16" if any(|x| x.is_finite() && f16::from_f32(x).is_infinite()) => {
            Some("past 65504, which fp16 makes infinite")
        }
        "int32" if any(|x| x.fract() != 0.0) => Some("that are not whole, which int32 cuts short"),
        "int32" if any(|x| x.abs() >= INEXACT) => Some("of 2^24 or more, which are rounded to f32"),
        _ => None,
    }
}

fn numbers(tensor: &TensorView<'_>) -> Option<Vec<f32>> {
    fn each<const N: usize>(bytes: &[u8], number: fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.iter().copied().map(number).collect())
    }
    match tensor.dtype() {
        Dtype::F16 => each(tensor.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => each(tensor.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F32 => each(tensor.data(), f32::from_le_bytes),
        Dtype::F64 => each(tensor.data(), |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::I32 => each(tensor.data(), |bytes| i32::from_le_bytes(bytes) as f32),
        Dtype::I64 => each(tensor.data(), |bytes| i64::from_le_bytes(bytes) as f32),
        _ => None,
    }
}

/// Writes each port in its declared type.
pub fn write_outputs(path: &Path, ports: &[Port], outputs: &BTreeMap<String, Vec<f32>>) -> Outcome {
    let encode = |port: &Port| -> (Dtype, Vec<u8>) {
        let values = outputs[&port.name].iter();
        match port.dtype.as_str() {
            "fp16" => (Dtype::F16, values.flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect()),
            "int32" => (Dtype::I32, values.flat_map(|&x| (x as i32).to_le_bytes()).collect()),
            _ => (Dtype::F32, values.flat_map(|x| x.to_le_bytes()).collect()),
        }
    };
    let encoded: Vec<_> = ports.iter().map(encode).collect();
    let mut views = Vec::new();
    for (port, (dtype, bytes)) in ports.iter().zip(&encoded) {
        views.push((&port.name, TensorView::new(*dtype, port.shape.clone(), bytes)?));
    }
    fs::write(path, safetensors::serialize(views, None)?).map_err(|error| {
        Failure::new(format!("cannot write {}: {error}; choose another --outputs", path.display()))
    })
}
