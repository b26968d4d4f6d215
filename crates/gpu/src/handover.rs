//! Hands a prompt's keys and values to another device, in the layout of [`KvCache`].
//!
//! One shader writes that layout. On a Mac it writes into the other device's own memory.
//! Elsewhere, or if sharing fails its check, it writes into a buffer that is then copied.

use std::ops::Range;
use std::sync::Arc;

use anetrain_ir::{Error, Heads, KvCache, Result};
use wgpu::Buffer;

use crate::context::Context;
use crate::kernels::{Grid, Kernel};
use crate::launch::{Sequence, shape};
use crate::layers::Cache;

/// Makes a buffer that is the given memory itself, or says why it cannot.
///
/// # Safety
/// The GPU must be done with the buffer before the memory is touched again or freed.
type Share = unsafe fn(&Context, &mut [u16]) -> Result<Buffer>;

#[cfg(target_vendor = "apple")]
const SHARE: Option<Share> = Some(crate::metal::share);
#[cfg(not(target_vendor = "apple"))]
const SHARE: Option<Share> = None;

/// The keys or the values of one attention op, and where they go.
struct Transfer<'a> {
    cache: &'a Buffer,
    heads: Heads,
    tokens: usize,
    surface: &'a mut [u16],
    /// Elements from one head to the next, and from one channel to the next.
    strides: [usize; 2],
    /// Where each channel's positions lie in the surface.
    channels: Vec<Range<usize>>,
}

impl Transfer<'_> {
    /// Adds the launch that writes into `target`, at these strides.
    fn push(&self, sequence: &mut Sequence, target: &Buffer, strides: [usize; 2]) {
        let Heads { key_value, size, .. } = self.heads;
        let grid = Grid { tokens: 128, ..Grid::per_token(Kernel::HandOver, key_value * size) };
        let shape = shape(&[], &[key_value, size, strides[0] / 2, strides[1] / 2], &[]);
        sequence.push(&[grid], &shape, &[self.cache, target]);
    }

    /// Fetches the layout with no room between channels, and gives the length of one.
    fn fetch(&self, context: &Arc<Context>) -> Result<(Vec<u16>, usize)> {
        let pitch = self.tokens.next_multiple_of(2);
        let mut packed = vec![0u16; self.heads.key_value * self.heads.size * pitch];
        let (target, staging) =
            (context.storage(2 * packed.len()), context.staging(2 * packed.len()));
        let mut sequence = Sequence::new(context, self.tokens);
        self.push(&mut sequence, &target, [self.heads.size * pitch, pitch]);
        let encoder = sequence.start(context.encoder(), self.tokens, 0);
        context.download(encoder, [&target, &staging], &mut packed)?;
        Ok((packed, pitch))
    }

    fn copy(&mut self, context: &Arc<Context>) -> Result<()> {
        let (packed, pitch) = self.fetch(context)?;
        for (channel, values) in self.channels.iter().cloned().zip(packed.chunks(pitch)) {
            self.surface[channel].copy_from_slice(&values[..self.tokens]);
        }
        Ok(())
    }

    /// Whether the surface holds what a copy would put there.
    fn has_arrived(&self, context: &Arc<Context>) -> Result<bool> {
        let (packed, pitch) = self.fetch(context)?;
        let mut channels = self.channels.iter().cloned().zip(packed.chunks(pitch));
        Ok(channels.all(|(channel, values)| self.surface[channel] == values[..self.tokens]))
    }
}

pub(crate) struct HandOver {
    /// `None` where memory cannot be shared, or once sharing has failed.
    share: Option<Share>,
    has_shared: bool,
    /// Says that sharing has failed, until it is taken.
    pub notice: Option<String>,
}

impl HandOver {
    pub fn new(context: &Arc<Context>) -> Self {
        context.pipeline(Kernel::HandOver);
        Self { share: SHARE, has_shared: false, notice: None }
    }

    /// Writes the first `tokens` positions of `caches` into `targets`, which have passed
    /// [`anetrain_ir::check_caches`].
    pub fn write(
        &mut self,
        context: &Arc<Context>,
        caches: &[Cache],
        targets: &mut [KvCache<'_>],
        tokens: usize,
    ) -> Result<()> {
        let mut transfers = Vec::new();
        for (&Cache { heads, ref keys, ref values }, target) in caches.iter().zip(targets) {
            let strides = [target.head_stride, target.channel_stride];
            let channels: Vec<_> = target.channels(heads, tokens).collect();
            for (cache, surface) in [(keys, &mut *target.keys), (values, &mut *target.values)] {
                let channels = channels.clone();
                transfers.push(Transfer { cache, heads, tokens, surface, strides, channels });
            }
        }
        if let Some(share) = self.share {
            let Err(cause) =
                context.guarded(|| self.write_in_place(context, share, &mut transfers))
            else {
                return Ok(());
            };
            self.share = None;
            self.notice = Some(format!(
                "The GPU cannot write into the Neural Engine's memory ({cause}), so the prompt's \
                 keys and values are copied."
            ));
        }
        context.guarded(|| transfers.iter_mut().try_for_each(|transfer| transfer.copy(context)))
    }

    /// The first time, it compares one surface with a copy before the result is trusted.
    fn write_in_place(
        &mut self,
        context: &Arc<Context>,
        share: Share,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        let Some(tokens) = transfers.first().map(|transfer| transfer.tokens) else { return Ok(()) };
        let mut sequence = Sequence::new(context, tokens);
        for transfer in transfers.iter_mut() {
            // SAFETY: the surfaces stay borrowed, and untouched, until the wait below. An early
            // return comes before anything is submitted.
            let target = unsafe { share(context, transfer.surface) }?;
            transfer.push(&mut sequence, &target, transfer.strides);
        }
        context.queue.submit([sequence.start(context.encoder(), tokens, 0).finish()]);
        drop(sequence);
        context.wait()?;
        if !self.has_shared && !transfers[0].has_arrived(context)? {
            return Err(Error::Device("what it wrote did not arrive".into()));
        }
        self.has_shared = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::GpuOptions;

    const HEADS: Heads = Heads::new(2, 2, 4);
    const TOKENS: usize = 5;
    const STRIDES: [usize; 2] = [40, 8];
    const UNTOUCHED: u16 = 0xabcd;

    /// A cache whose elements count up, and the surface that it should become.
    fn counting_cache() -> (Arc<Context>, Buffer, Vec<u16>) {
        let options = GpuOptions { full_precision: true, ..GpuOptions::default() };
        let context = Arc::new(Context::open(&options).unwrap());
        let values: Vec<f32> = (0..8 * (TOKENS + 1)).map(|index| index as f32).collect();
        let cache = context.storage(4 * values.len());
        context.write(&cache, &values);
        let mut expected = vec![UNTOUCHED; 80];
        for (index, &value) in values[..8 * TOKENS].iter().enumerate() {
            let (position, head, channel) = (index / 8, index % 8 / 4, index % 4);
            expected[head * STRIDES[0] + channel * STRIDES[1] + position] =
                f16::from_f32(value).to_bits();
        }
        (context, cache, expected)
    }

    #[test]
    #[ignore = "needs a Vulkan or Metal adapter"]
    fn writing_in_place_leaves_the_rest_of_a_surface_alone() {
        let (context, cache, expected) = counting_cache();
        let mut surface = vec![UNTOUCHED; 80];
        let target = context.storage(160);
        context.write(&target, &surface);
        let mut sequence = Sequence::new(&context, TOKENS);
        Transfer {
            cache: &cache,
            heads: HEADS,
            tokens: TOKENS,
            surface: &mut [],
            strides: STRIDES,
            channels: Vec::new(),
        }
        .push(&mut sequence, &target, STRIDES);
        let encoder = sequence.start(context.encoder(), TOKENS, 0);
        context.download(encoder, [&target, &context.staging(160)], &mut surface).unwrap();
        assert_eq!(surface, expected);
    }

    #[test]
    #[ignore = "needs a Vulkan or Metal adapter"]
    fn sharing_that_fails_is_announced_once_and_replaced_by_a_copy() {
        let (context, cache, expected) = counting_cache();
        let caches = [Cache { heads: HEADS, keys: cache.clone(), values: cache }];
        let refused: Share = |_, _| Err(Error::Device("refused".into()));
        let not_really_shared: Share = |context, memory| Ok(context.storage(2 * memory.len()));
        for (share, cause) in [(refused, "refused"), (not_really_shared, "did not arrive")] {
            let mut hand_over = HandOver { share: Some(share), ..HandOver::new(&context) };
            for announces in [true, false] {
                let (keys, values) = (&mut [UNTOUCHED; 80], &mut [UNTOUCHED; 80]);
                let [head_stride, channel_stride] = STRIDES;
                let mut targets = [KvCache { keys, values, head_stride, channel_stride }];
                hand_over.write(&context, &caches, &mut targets, TOKENS).unwrap();
                assert_eq!([&*targets[0].keys, &*targets[0].values], [&expected[..]; 2]);
                let notice = hand_over.notice.take();
                assert_eq!(notice.map(|notice| notice.contains(cause)), announces.then_some(true));
            }
        }
    }
}
