//! Lets a shader write into memory that another device owns, such as an IOSurface.

use std::ptr::NonNull;

use anetrain_ir::{Error, Result};
use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::api::Metal;

use crate::context::Context;

/// The page size of every Mac with a Neural Engine.
const PAGE_BYTES: usize = 16 << 10;

/// A buffer that is `memory` itself.
///
/// # Safety
/// The GPU must be done with the buffer before `memory` is touched again or freed.
pub(crate) unsafe fn share(context: &Context, memory: &mut [u16]) -> Result<wgpu::Buffer> {
    let refusal = |cause: &str| Error::Device(cause.into());
    let bytes = size_of_val(memory);
    let start = NonNull::from(memory).cast();
    if !start.addr().get().is_multiple_of(PAGE_BYTES) || !bytes.is_multiple_of(PAGE_BYTES) {
        return Err(refusal("a surface is not made of whole pages"));
    }
    // SAFETY: the device is only asked for a buffer, and is not destroyed.
    let device = unsafe { context.device.as_hal::<Metal>() };
    let device = device.ok_or_else(|| refusal("the adapter is not Metal's"))?;
    // SAFETY: the range is whole pages that the caller keeps alive. With no deallocator, Metal
    // never frees them.
    let raw = unsafe {
        let shared = MTLResourceOptions::StorageModeShared;
        device
            .raw_device()
            .newBufferWithBytesNoCopy_length_options_deallocator(start, bytes, shared, None)
    };
    let raw = raw.ok_or_else(|| refusal("Metal would not map a surface"))?;
    drop(device);
    let descriptor = wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    };
    // SAFETY: the buffer is this device's, is initialised, and has the descriptor's size.
    Ok(unsafe {
        let buffer = wgpu::hal::metal::Device::buffer_from_raw(raw);
        context.device.create_buffer_from_hal::<Metal>(buffer, &descriptor)
    })
}
