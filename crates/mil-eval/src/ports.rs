//! Moves numbers between row-major floats and a port's padded rows.

use anetrain_ane_sys::{Element, Port, Result, Surface, failed};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::loops::{CHUNK, TASK, chunks};

/// Fails, in the engine's words, if a surface cannot hold a port.
pub(crate) fn fits(port: &Port, surface: &dyn Surface) -> Result<()> {
    if surface.size() >= port.bytes() {
        return Ok(());
    }
    let (name, needed, size) = (&port.name, port.bytes(), surface.size());
    let fault = format!("`{name}` takes {needed} bytes, not {size} (R4)");
    Err(failed(format!("status=0x1d, IOSurface smaller than the model expects: {fault}")))
}

fn is_dense(port: &Port) -> bool {
    port.bytes() == port.rows() * port.shape[3] * port.element.bytes()
}

/// Reads a port's elements from any driver's surface.
///
/// # Panics
/// If `values` is not of the port's size.
pub fn read_port(port: &Port, surface: &dyn Surface, values: &mut [f32]) -> Result<()> {
    assert_eq!(values.len(), port.rows() * port.shape[3], "the elements of {}", port.name);
    fits(port, surface)?;
    let element = port.element;
    surface.read(&mut |bytes| {
        if is_dense(port) {
            chunks(values, CHUNK, |at, part| decode(element, &bytes[at * element.bytes()..], part));
        } else {
            for (row, part) in values.chunks_mut(port.shape[3]).enumerate() {
                decode(element, &bytes[port.row_offset(row)..], part);
            }
        }
    })
}

/// Writes a port's elements to any driver's surface, and leaves the padding as it is.
///
/// # Panics
/// If `values` is not of the port's size.
pub fn write_port(port: &Port, surface: &dyn Surface, values: &[f32]) -> Result<()> {
    assert_eq!(values.len(), port.rows() * port.shape[3], "the elements of {}", port.name);
    fits(port, surface)?;
    let element = port.element;
    surface.write(&mut |bytes| {
        if !is_dense(port) {
            for (row, part) in values.chunks(port.shape[3]).enumerate() {
                encode(element, part, &mut bytes[port.row_offset(row)..]);
            }
        } else if values.len() < 2 * TASK {
            encode(element, values, bytes);
        } else {
            let parts = values.par_chunks(TASK).zip(bytes.par_chunks_mut(TASK * element.bytes()));
            parts.for_each(|(part, bytes)| encode(element, part, bytes));
        }
    })
}

/// Fills `values` from the start of `bytes`.
fn decode(element: Element, bytes: &[u8], values: &mut [f32]) {
    let bytes = &bytes[..values.len() * element.bytes()];
    match element {
        Element::F16 => bytemuck::cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
        Element::F32 => values.copy_from_slice(bytemuck::cast_slice(bytes)),
        Element::I32 => {
            let ints = bytemuck::cast_slice::<_, i32>(bytes);
            values.iter_mut().zip(ints).for_each(|(value, &int)| *value = int as f32);
        }
    }
}

/// Writes `values` to the start of `bytes`.
fn encode(element: Element, values: &[f32], bytes: &mut [u8]) {
    let bytes = &mut bytes[..values.len() * element.bytes()];
    match element {
        Element::F16 => bytemuck::cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
        Element::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
        Element::I32 => {
            let ints = bytemuck::cast_slice_mut::<_, i32>(bytes);
            ints.iter_mut().zip(values).for_each(|(int, &value)| *int = value as i32);
        }
    }
}
