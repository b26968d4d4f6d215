//! The kernels in `shaders/`, and which of them suits how many tokens.

use anetrain_ir::Heads;

/// What the adapter allows, as far as it shapes a plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Whether matrices and caches are kept in f16.
    pub half: bool,
    /// The largest buffer that a kernel can bind.
    pub buffer_bytes: usize,
    pub workgroup_bytes: usize,
    /// Workgroups along one axis of a dispatch.
    pub workgroups: usize,
}

impl Limits {
    /// The size of an element of a matrix or a cache.
    pub fn stored_bytes(&self) -> usize {
        if self.half { 2 } else { 4 }
    }
}

/// The most channels in a head: the kernel for few tokens gives each of its threads four.
pub(crate) const MAX_HEAD_SIZE: usize = 1024;

/// Up to this many tokens, a tile would be mostly padding.
const FEW_TOKENS: usize = 4;

/// A larger tile reads less memory, but only pays once it makes this many workgroups.
const ENOUGH_WORKGROUPS: usize = 200;

/// The constants of `product_tiles.wgsl`, which describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tile {
    tokens: usize,
    outputs: usize,
    depth: usize,
    own_tokens: usize,
    own_quads: usize,
    slices: usize,
}

/// From small to large. The first fits in the 16 KiB of workgroup memory that every adapter has.
const TILES: [Tile; 3] = [
    Tile { tokens: 32, outputs: 32, depth: 8, own_tokens: 4, own_quads: 1, slices: 4 },
    Tile { tokens: 64, outputs: 64, depth: 8, own_tokens: 8, own_quads: 1, slices: 2 },
    Tile { tokens: 128, outputs: 64, depth: 8, own_tokens: 8, own_quads: 2, slices: 1 },
];

impl Tile {
    fn workgroup_bytes(self) -> usize {
        16 * self.depth * (self.tokens + self.outputs + 1) + 4 * self.tokens
    }
}

/// One compiled shader. Shapes are uniforms, so a model needs about ten of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Embed,
    ProductRows,
    ProductTiles(Tile),
    Elementwise,
    Norm,
    Rope,
    Append,
    AttentionRows { size: usize },
    AttentionTiles { size: usize, own: usize },
    Conv,
    Gates,
    DeltaRule,
    Pick,
    Loss,
    HandOver,
}

macro_rules! shaders {
    ($($name:literal),+) => {
        concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+)
    };
}

impl Kernel {
    /// How many storage buffers it reads, and how many it writes.
    pub fn buffers(self) -> (usize, usize) {
        match self {
            Self::HandOver => (1, 1),
            Self::Embed | Self::Elementwise | Self::Norm | Self::Pick | Self::Loss => (2, 1),
            Self::Rope => (3, 1),
            Self::ProductRows | Self::ProductTiles(_) | Self::Gates => (4, 1),
            Self::Conv => (3, 2),
            Self::Append | Self::DeltaRule => (4, 2),
            Self::AttentionRows { .. } | Self::AttentionTiles { .. } => (5, 1),
        }
    }

    /// The whole WGSL module.
    pub fn source(self, half: bool) -> String {
        let (constants, body) = match self {
            Self::Embed => (vec![], shaders!("embed")),
            Self::ProductRows => (vec![], shaders!("product", "product_rows")),
            Self::ProductTiles(tile) => (
                vec![
                    ("TOKENS", tile.tokens),
                    ("OUTPUTS", tile.outputs),
                    ("DEPTH", tile.depth),
                    ("OWN_TOKENS", tile.own_tokens),
                    ("OWN_QUADS", tile.own_quads),
                    ("SLICES", tile.slices),
                ],
                shaders!("product", "product_tiles"),
            ),
            Self::Elementwise => (vec![], shaders!("elementwise")),
            Self::Norm => (vec![], shaders!("norm")),
            Self::Rope => (vec![], shaders!("heads", "rope")),
            Self::Append => (vec![], shaders!("heads", "append")),
            Self::AttentionRows { size } => {
                (vec![("SIZE", size)], shaders!("heads", "attention", "attention_rows"))
            }
            Self::AttentionTiles { size, own } => (
                vec![("SIZE", size), ("OWN", own)],
                shaders!("heads", "attention", "attention_tiles"),
            ),
            Self::Conv => (vec![], shaders!("conv")),
            Self::Gates => (vec![], shaders!("gates")),
            Self::DeltaRule => (vec![], shaders!("delta_rule")),
            Self::Pick => (vec![], shaders!("pick")),
            Self::Loss => (vec![], shaders!("loss")),
            Self::HandOver => (vec![], shaders!("hand_over")),
        };
        let stored = if half { "enable f16;\nalias Stored = f16;" } else { "alias Stored = f32;" };
        let constants: String =
            constants.iter().map(|(name, value)| format!("const {name} = {value}u;\n")).collect();
        format!("{stored}\n{constants}{}{body}", shaders!("common"))
    }
}

/// A kernel with the number of workgroups that it needs: `groups` for every `tokens` tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub kernel: Kernel,
    /// A pass uses the last grid in a list for which it has this many tokens.
    pub from_tokens: usize,
    pub tokens: usize,
    pub groups: usize,
}

impl Grid {
    pub fn per_token(kernel: Kernel, groups: usize) -> Self {
        Self { kernel, from_tokens: 0, tokens: 1, groups }
    }

    /// For the kernels that give each of a token's `items` a thread, 64 to a workgroup.
    pub fn per_item(kernel: Kernel, items: usize) -> Self {
        Self::per_token(kernel, items.div_ceil(64))
    }

    /// The same tiles, used only where there are enough of them to fill a GPU.
    fn when_plentiful(self) -> Self {
        Self { from_tokens: ENOUGH_WORKGROUPS.div_ceil(self.groups) * self.tokens, ..self }
    }
}

/// The grids for a product with `outputs` rows of weights.
pub(crate) fn product_grids(outputs: usize, limits: &Limits) -> Vec<Grid> {
    let tiled = |tile: Tile| Grid {
        kernel: Kernel::ProductTiles(tile),
        from_tokens: FEW_TOKENS + 1,
        tokens: tile.tokens,
        groups: outputs.div_ceil(tile.outputs),
    };
    let larger = TILES[1..].iter().filter(|tile| tile.workgroup_bytes() <= limits.workgroup_bytes);
    let smallest = [Grid::per_token(Kernel::ProductRows, outputs / 4), tiled(TILES[0])];
    smallest.into_iter().chain(larger.map(|&tile| tiled(tile).when_plentiful())).collect()
}

/// The grids for attention. Heads too wide for workgroup memory always go token by token.
pub(crate) fn attention_grids(heads: Heads, limits: &Limits) -> Vec<Grid> {
    let size = heads.size;
    let tiled = |own: usize| {
        let (queries, pitch) = (16 * own, size.div_ceil(4) | 1);
        // The sizes of `queries` and `tile`, and of `weights` and `partials`, in the shader.
        let bytes = 16 * (queries + 32) * pitch + queries * (16 * 9 + 4 * 8);
        (bytes <= limits.workgroup_bytes).then_some(Grid {
            kernel: Kernel::AttentionTiles { size, own },
            from_tokens: FEW_TOKENS + 1,
            tokens: queries,
            groups: heads.query,
        })
    };
    let rows = Grid::per_token(Kernel::AttentionRows { size }, heads.query);
    [Some(rows), tiled(1), tiled(2).map(Grid::when_plentiful)].into_iter().flatten().collect()
}
