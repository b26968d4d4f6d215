//! An open adapter: its buffers, its compiled kernels and its errors.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Mutex, PoisonError, mpsc};

use anetrain_ir::{Error, Result};
use wgpu::{Buffer, BufferUsages, ComputePipeline};

use crate::kernels::{Kernel, Limits};

/// Makes an adapter act as a lesser one. The default uses all that it has.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuOptions {
    /// Keeps matrices and caches in f32, as on an adapter without f16.
    pub full_precision: bool,
    /// Lowers the limit on the size of a buffer that a kernel binds.
    pub max_buffer_bytes: Option<u64>,
    /// Lowers the limit on workgroups along one axis of a dispatch.
    pub max_workgroups: Option<u32>,
}

pub(crate) struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: wgpu::AdapterInfo,
    pub limits: Limits,
    pipelines: Mutex<HashMap<Kernel, ComputePipeline>>,
}

/// Kernels index with 32 bits, and some drivers take an offset as signed.
const MAX_BUFFER_BYTES: u64 = 1 << 30;

impl Context {
    pub fn open(options: &GpuOptions) -> Result<Self> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let wanted = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = pollster::block_on(instance.request_adapter(&wanted)).map_err(|_| {
            let advice = "install your GPU's Vulkan driver, or use --device cpu";
            Error::Device(format!("there is no Metal or Vulkan adapter; {advice}"))
        })?;

        let half =
            !options.full_precision && adapter.features().contains(wgpu::Features::SHADER_F16);
        let mut granted = adapter.limits();
        let most =
            granted.max_buffer_size.min(options.max_buffer_bytes.unwrap_or(MAX_BUFFER_BYTES));
        granted.max_storage_buffer_binding_size = granted.max_storage_buffer_binding_size.min(most);
        granted.max_compute_workgroups_per_dimension = granted
            .max_compute_workgroups_per_dimension
            .min(options.max_workgroups.unwrap_or(u32::MAX));
        let limits = Limits {
            half,
            buffer_bytes: granted.max_storage_buffer_binding_size as usize,
            workgroup_bytes: granted.max_compute_workgroup_storage_size as usize,
            workgroups: granted.max_compute_workgroups_per_dimension as usize,
        };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: if half { wgpu::Features::SHADER_F16 } else { Default::default() },
            required_limits: granted,
            ..Default::default()
        };
        let info = adapter.get_info();
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|cause| failure(&info, cause))?;
        Ok(Self { device, queue, info, limits, pipelines: Mutex::default() })
    }

    /// Runs `work`, and returns as an error whatever wgpu would otherwise panic with.
    /// Every call into wgpu after [`Context::open`] belongs inside one.
    pub fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [invalid, internal, memory] =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let result = work();
        // A buffer that could not be made is invalid from then on, so memory is the first cause.
        let [memory, internal, invalid] =
            [memory, internal, invalid].map(|scope| pollster::block_on(scope.pop()));
        if memory.is_some() {
            return Err(failure(&self.info, "out of memory for this model at this length"));
        }
        internal.or(invalid).map_or(result, |cause| Err(failure(&self.info, cause)))
    }

    /// A zeroed buffer that kernels can read and write.
    pub fn storage(&self, bytes: usize) -> Buffer {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    /// A uniform buffer that holds `words`.
    pub fn uniform(&self, words: &[u32]) -> Buffer {
        let buffer = self.buffer(4 * words.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        self.write(&buffer, words);
        buffer
    }

    /// A buffer for [`Context::download`] to pass data through.
    pub fn staging(&self, bytes: usize) -> Buffer {
        self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    fn buffer(&self, bytes: usize, usage: BufferUsages) -> Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes.max(1).next_multiple_of(16) as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    /// Takes effect before the next submission, and after all earlier ones.
    pub fn write<T: bytemuck::Pod>(&self, buffer: &Buffer, data: &[T]) {
        self.queue.write_buffer(buffer, 0, bytemuck::cast_slice(data));
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Waits until all writes and submissions are done.
    pub fn wait(&self) -> Result<()> {
        self.queue.submit([]);
        self.poll()
    }

    /// Goes under wgpu's own `poll`, which panics if the device is lost.
    fn poll(&self) -> Result<()> {
        let core = self.device.as_core().expect("Metal and Vulkan both run on wgpu's core");
        let status = core.poll(wgpu::wgt::PollType::wait_indefinitely());
        status.map(drop).map_err(|cause| failure(&self.info, cause))
    }

    /// Submits `encoder`, then fills `into` from the start of `source`. Its size in bytes must be a
    /// multiple of 4.
    pub fn download<T: bytemuck::Pod>(
        &self,
        mut encoder: wgpu::CommandEncoder,
        [source, staging]: [&Buffer; 2],
        into: &mut [T],
    ) -> Result<()> {
        let bytes = size_of_val(into) as u64;
        encoder.copy_buffer_to_buffer(source, 0, staging, 0, bytes);
        self.queue.submit([encoder.finish()]);
        let (sender, receiver) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, ..bytes, move |result| drop(sender.send(result)));
        self.poll()?;
        let mapped = receiver.recv().map_err(|cause| failure(&self.info, cause))?;
        mapped.map_err(|cause| failure(&self.info, cause))?;
        let view = staging.get_mapped_range(..bytes).map_err(|cause| failure(&self.info, cause))?;
        bytemuck::cast_slice_mut(into).copy_from_slice(&view);
        drop(view);
        staging.unmap();
        Ok(())
    }

    /// Two uniforms, then `inputs` buffers to read, then `outputs` to write.
    pub fn bind_layout(&self, (inputs, outputs): (usize, usize)) -> wgpu::BindGroupLayout {
        let entry = |binding: usize| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: match binding {
                    0 | 1 => wgpu::BufferBindingType::Uniform,
                    _ => wgpu::BufferBindingType::Storage { read_only: binding < 2 + inputs },
                },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..2 + inputs + outputs).map(entry).collect();
        let descriptor = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
        self.device.create_bind_group_layout(&descriptor)
    }

    /// Compiles a kernel, once for the life of the device.
    pub fn pipeline(&self, kernel: Kernel) -> ComputePipeline {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        pipelines.entry(kernel).or_insert_with(|| self.compile(kernel)).clone()
    }

    fn compile(&self, kernel: Kernel) -> ComputePipeline {
        let name = format!("{kernel:?}");
        let source = wgpu::ShaderSource::Wgsl(kernel.source(self.limits.half).into());
        // The counter that wgpu adds to each loop keeps drivers from unrolling it.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop in the kernels counts up to a bound, and indices stay checked.
        let module = unsafe {
            let descriptor = wgpu::ShaderModuleDescriptor { label: Some(&name), source };
            self.device.create_shader_module_trusted(descriptor, checks)
        };
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&self.bind_layout(kernel.buffers()))],
            ..Default::default()
        });
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&name),
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            // Every kernel writes workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}

fn failure(adapter: &wgpu::AdapterInfo, cause: impl Display) -> Error {
    let cause = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    Error::Device(format!("the GPU ({}) failed: {cause}; try --device cpu", adapter.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a Vulkan or Metal adapter"]
    fn a_refused_buffer_and_a_lost_device_are_errors_and_not_panics() {
        let context = Context::open(&GpuOptions::default()).unwrap();
        let refused = context.guarded(|| Ok(context.storage(1 << 60)));
        assert!(refused.unwrap_err().to_string().ends_with("try --device cpu"));

        let buffers = [&context.storage(16), &context.staging(16)];
        let download = || context.download(context.encoder(), buffers, &mut [0u32; 4]);
        context.guarded(download).unwrap();
        context.device.destroy();
        assert!(matches!(context.guarded(download), Err(Error::Device(_))));
    }
}
