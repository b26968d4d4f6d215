//! Kernels bound to their buffers, ready to run on any number of tokens.

use std::sync::Arc;

use wgpu::{BindGroup, Buffer, CommandEncoder, ComputePipeline};

use crate::context::Context;
use crate::kernels::Grid;

/// Submitting in pieces lets the GPU start while the host still encodes.
const LAUNCHES_PER_SUBMISSION: usize = 48;

/// Columns `first .. first + width` of a row-major buffer, as `View` in `common.wgsl`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct View {
    pub first: usize,
    pub stride: usize,
    pub width: usize,
}

impl View {
    /// A whole buffer, whose rows are padded to a multiple of four columns.
    pub fn whole(width: usize) -> Self {
        Self { first: 0, stride: width.next_multiple_of(4), width }
    }
}

/// The words of a kernel's `Shape`, which always has its views first, then integers, then floats.
pub(crate) fn shape(views: &[View], integers: &[usize], floats: &[f32]) -> Vec<u32> {
    let views = views.iter().flat_map(|view| [view.first, view.stride, view.width, 0]);
    let integers = views.chain(integers.iter().copied()).map(|integer| integer as u32);
    integers.chain(floats.iter().map(|float| float.to_bits())).collect()
}

struct Launch {
    buffers: BindGroup,
    grids: Vec<(Grid, ComputePipeline)>,
}

/// Launches that run in order, on the same tokens.
pub(crate) struct Sequence {
    context: Arc<Context>,
    span: Buffer,
    max_tokens: usize,
    launches: Vec<Launch>,
}

impl Sequence {
    pub fn new(context: &Arc<Context>, max_tokens: usize) -> Self {
        let span = context.uniform(&[0, 0]);
        Self { context: context.clone(), span, max_tokens, launches: Vec::new() }
    }

    /// Appends a launch, and compiles those of its grids that a pass could use.
    /// `buffers` are in the order of the kernel's bindings.
    pub fn push(&mut self, grids: &[Grid], shape: &[u32], buffers: &[&Buffer]) {
        let context = &self.context;
        let uniforms = [&self.span, &context.uniform(shape)];
        let resources = uniforms.iter().chain(buffers).map(|buffer| buffer.as_entire_binding());
        let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
        let entries: Vec<_> = (0..).zip(resources).map(entry).collect();
        let buffers = context.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &context.bind_layout(grids[0].kernel.buffers()),
            entries: &entries,
        });
        let reachable = grids.iter().filter(|grid| grid.from_tokens <= self.max_tokens);
        let grids = reachable.map(|&grid| (grid, context.pipeline(grid.kernel))).collect();
        self.launches.push(Launch { buffers, grids });
    }

    /// Starts a pass over `tokens` tokens, whose keys and values go in the caches from `base` on.
    /// The last launches are left in the returned encoder, which must be submitted before this
    /// sequence starts again.
    pub fn start(&self, mut encoder: CommandEncoder, tokens: usize, base: usize) -> CommandEncoder {
        let context = &self.context;
        context.write(&self.span, &[tokens as u32, base as u32]);
        for (index, launches) in self.launches.chunks(LAUNCHES_PER_SUBMISSION).enumerate() {
            if index > 0 {
                context.queue.submit([std::mem::replace(&mut encoder, context.encoder()).finish()]);
            }
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for launch in launches {
                launch.dispatch(&mut pass, tokens, context.limits.workgroups);
            }
        }
        encoder
    }
}

impl Launch {
    fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, tokens: usize, max_groups: usize) {
        let suited = self.grids.iter().rfind(|(grid, _)| grid.from_tokens <= tokens);
        let (grid, pipeline) = suited.expect("the first grid takes any number of tokens");
        let groups = tokens.div_ceil(grid.tokens) * grid.groups;
        let rows = groups.div_ceil(max_groups);
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &self.buffers, &[]);
        pass.dispatch_workgroups(groups.div_ceil(rows) as u32, rows as u32, 1);
    }
}
