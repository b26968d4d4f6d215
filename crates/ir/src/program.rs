//! A whole model: parameters, and the layers that read them.

use std::collections::HashSet;

use crate::{
    Affine, Derivative, Error, Function, Op, Repeats, Result, Schedule, Storage, TokenRows, Type,
    autodiff, differentiate, passes,
};

/// An index into [`Program::params`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParamId(pub usize);

/// A named matrix or vector that lives on the device.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    /// Its name in the model's files.
    pub name: String,
    /// A matrix or a vector. Weight decay applies to matrices only, and not to token rows.
    pub ty: Type,
    /// A frozen parameter has no gradient and no optimizer state.
    pub trainable: bool,
    /// A type that holds every value exactly, in which [`crate::Weights::read_words`] gives them. Only
    /// a frozen matrix has another than f32.
    pub storage: Storage,
}

impl Param {
    /// A parameter in f32.
    pub fn new(name: impl Into<String>, ty: Type, trainable: bool) -> Self {
        Self { name: name.into(), ty, trainable, storage: Storage::F32 }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.ty.elements(0)
    }

    /// Whether a frozen parameter of this shape can be kept in `storage`.
    pub fn fits(&self, storage: Storage) -> bool {
        let is_matrix =
            matches!(self.ty, Type::Matrix(_, columns) if columns.is_multiple_of(storage.unit()));
        storage == Storage::F32 || storage.affine().is_none_or(Affine::is_known) && is_matrix
    }

    /// The size of its values in their storage type.
    pub fn stored_bytes(&self) -> u64 {
        4 * self.storage.words(self.elements()) as u64
    }
}

/// An activation that a call reads beside the hidden state, from further back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variant's comment describes its fields")]
pub enum Skip {
    /// The embedded tokens.
    Embedding,
    /// The tokens' rows in a further table, `[vocabulary, any width]`, which nothing else reads.
    Lookup(ParamId),
    /// An output of an earlier call, both by index. Output 0 is the hidden state after that call.
    Output { call: usize, output: usize },
    /// A mask of so many channels, which [`crate::Dropout`] gives. It takes no gradient.
    Mask { width: usize },
}

/// One use of a function. It takes the hidden state, then `params`, then `skips`. It returns the
/// next hidden state, then any activations for later calls to read.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// Names the layer in messages, such as `model.layers.3.mlp`.
    pub name: String,
    /// An index into [`Program::functions`].
    pub function: usize,
    /// Its matrices and vectors.
    pub params: Vec<ParamId>,
    /// Values that skip the layers between their maker and this one, such as shared keys.
    pub skips: Vec<Skip>,
}

impl Call {
    /// The tables that it looks the tokens up in.
    pub fn tables(&self) -> impl Iterator<Item = ParamId> {
        self.skips
            .iter()
            .filter_map(|skip| if let Skip::Lookup(id) = *skip { Some(id) } else { None })
    }
}

/// Embeds tokens, passes them through `calls` in order, and classifies the result.
///
/// The classifier is a linear layer with no bias, fused with a log-softmax. A parameter
/// may be used any number of times; a tied model's classifier is its embedding.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Every parameter.
    pub params: Vec<Param>,
    /// Each is compiled once, for all of its calls.
    pub functions: Vec<Function>,
    /// `[vocabulary, width]`.
    pub embedding: ParamId,
    /// The layers, the final norm included.
    pub calls: Vec<Call>,
    /// `[vocabulary, width]`.
    pub classifier: ParamId,
    /// If set, each logit becomes `cap · tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// Rows of those two tables that train while the tables are frozen.
    pub token_rows: Option<TokenRows>,
}

impl Program {
    /// The parameter with this id.
    pub fn param(&self, id: ParamId) -> &Param {
        &self.params[id.0]
    }

    /// Every parameter with its id.
    pub fn each_param(&self) -> impl Iterator<Item = (ParamId, &Param)> {
        self.params.iter().enumerate().map(|(index, param)| (ParamId(index), param))
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.param(self.embedding).ty.dims(0).0
    }

    /// The width of the hidden state.
    pub fn width(&self) -> usize {
        self.param(self.embedding).ty.width()
    }

    /// The keys and values that a decoder keeps for each token.
    pub fn cached_per_token(&self) -> usize {
        let nodes = self.calls.iter().flat_map(|call| self.functions[call.function].nodes());
        let cached = nodes.map(|node| match node.op {
            crate::Op::Attention { heads, .. } => 2 * heads.key_value * heads.size,
            _ => 0,
        });
        cached.sum()
    }

    /// Whether any weight is quantised.
    pub fn is_quantized(&self) -> bool {
        self.params.iter().any(|param| param.storage.affine().is_some())
    }

    /// The first call that the backward pass must reach: nothing before it trains.
    pub fn first_trained_call(&self) -> usize {
        if self.trained_embedding().is_some() {
            return 0;
        }
        let trains = |call: &Call| {
            call.params.iter().copied().chain(call.tables()).any(|id| self.param(id).trainable)
        };
        self.calls.iter().position(trains).unwrap_or(self.calls.len())
    }

    /// The derivative of each function, in order. A function that is never called counts as
    /// frozen.
    pub fn derivatives(&self, repeats: Repeats) -> Vec<Derivative> {
        let derive = |(index, function): (usize, &Function)| {
            let types = function.types_of(function.inputs());
            let mut varies: Vec<bool> = types.into_iter().map(Type::is_activation).collect();
            if let Some(call) = self.calls.iter().find(|call| call.function == index) {
                varies[1..1 + call.params.len()].copy_from_slice(&self.trainable_params(call));
                for (varies, skip) in varies[1 + call.params.len()..].iter_mut().zip(&call.skips) {
                    *varies = !matches!(skip, Skip::Mask { .. });
                }
            }
            differentiate(function, &varies, repeats)
        };
        self.functions.iter().enumerate().map(derive).collect()
    }

    /// The useful multiplies and adds of one forward and backward pass over `batch` rows of `seq`.
    pub fn training_flops(&self, batch: usize, seq: usize) -> u64 {
        let parts = Schedule::training(self, Repeats::CheapOps).placement(self, "", batch, seq);
        parts.iter().map(|part| part.flops).sum()
    }

    /// Checks everything that devices rely on and that [`Function`] does not hold by itself.
    pub fn verify(&self) -> Result<()> {
        let mut names = HashSet::new();
        for param in &self.params {
            let name = &param.name;
            require(names.insert(name), || format!("two parameters are named {name}"))?;
            let is_weight = !param.ty.is_activation() && param.elements() > 0;
            require(is_weight, || format!("parameter {name} cannot have shape {}", param.ty))?;
            let is_exact = !param.trainable || param.storage == Storage::F32;
            require(is_exact, || format!("parameter {name} trains, so it must be kept in f32"))?;
            require(param.fits(param.storage), || {
                format!(
                    "parameter {name} has shape {}, which {} cannot hold",
                    param.ty, param.storage
                )
            })?;
        }
        let ty = |id: ParamId| self.params.get(id.0).map(|param| param.ty);
        let tables = matches!(ty(self.embedding), Some(Type::Matrix(..)))
            && ty(self.embedding) == ty(self.classifier);
        require(tables, || {
            "the embedding and the classifier must be matrices of one shape".into()
        })?;
        require(!self.calls.is_empty(), || "a model needs at least one layer".into())?;
        let is_capped_well = self.logit_cap.is_none_or(|cap| cap.is_normal() && cap > 0.0);
        require(is_capped_well, || "the cap on logits must be a positive number".into())?;
        self.token_rows.iter().try_for_each(|rows| self.verify_token_rows(rows))?;
        self.functions.iter().try_for_each(|function| self.verify_layer(function))?;
        (0..self.calls.len()).try_for_each(|index| self.verify_call(index))
    }

    fn verify_token_rows(&self, rows: &TokenRows) -> Result<()> {
        let within = rows.ids.last().is_some_and(|&last| (last as usize) < self.vocabulary());
        require(within && rows.ids.is_sorted_by(|a, b| a < b), || {
            "the ids of token rows must ascend, and lie within the vocabulary".into()
        })?;
        let is_tied = self.embedding == self.classifier;
        require(is_tied == (rows.embedding == rows.classifier), || {
            "token rows must be tied exactly if their tables are".into()
        })?;
        let ty = Type::Matrix(rows.ids.len(), self.width());
        self.tables_with_rows().try_for_each(|(table, id)| {
            let fits = self.params.get(id.0).is_some_and(|rows| rows.trainable && rows.ty == ty);
            require(fits && !self.param(table).trainable, || {
                format!("token rows must train and have shape {ty}, and their table must be frozen")
            })?;
            // A layer would see the copy of the rows in the table, and send them no gradient.
            require(!self.calls.iter().any(|call| call.params.contains(&table)), || {
                "no layer can read a table that has token rows".into()
            })
        })
    }

    fn verify_layer(&self, function: &Function) -> Result<()> {
        let (name, hidden) = (function.name(), Type::Activation(self.width()));
        let maps_hidden = match (function.inputs().first(), function.outputs()) {
            (Some(&x), &[y, ..]) => function.ty(x) == hidden && function.ty(y) == hidden,
            _ => false,
        };
        require(maps_hidden, || format!("{name} must take {hidden} first, and return that shape"))?;
        require(!function.nodes().is_empty(), || format!("{name} returns its input unchanged"))?;
        let gives_activations =
            function.types_of(function.outputs()).into_iter().all(Type::is_activation);
        require(gives_activations, || format!("{name} must return only activations"))?;
        let function = &passes::decompose(function, &|_| false);
        for node in function.nodes() {
            let op = node.op.name();
            require(autodiff::is_forward_op(function, &node.op), || {
                format!("{name} uses {op} as only a backward pass may")
            })?;
            if let Op::FakeQuant { scale, .. } | Op::ScaleBy { factor: scale, .. } = node.op {
                let is_param = function.inputs().contains(&scale);
                require(is_param, || format!("the scale of {op} in {name} must be a parameter"))?;
            }
        }
        Ok(())
    }

    fn verify_call(&self, index: usize) -> Result<()> {
        let call = &self.calls[index];
        let name = &call.name;
        let Some(function) = self.functions.get(call.function) else {
            return Err(Error::Invalid(format!("{name} calls a function that does not exist")));
        };
        let params = call.params.iter().map(|id| self.params.get(id.0).map(|param| param.ty));
        let skips = call.skips.iter().map(|skip| match *skip {
            Skip::Embedding => Some(Type::Activation(self.width())),
            Skip::Lookup(table) => {
                let Param { ty, trainable, .. } = *self.params.get(table.0)?;
                // Beside token rows, a gradient has rows for their ids alone.
                let fits = ty == Type::Matrix(self.vocabulary(), ty.width())
                    && !(trainable && self.token_rows.is_some());
                fits.then_some(Type::Activation(ty.width()))
            }
            Skip::Mask { width } => Some(Type::Activation(width)),
            Skip::Output { call, output } => {
                let maker = &self.functions[self.calls[..index].get(call)?.function];
                Some(maker.ty(*maker.outputs().get(output)?))
            }
        });
        let fits = params
            .chain(skips)
            .eq(function.inputs()[1..].iter().map(|&input| Some(function.ty(input))));
        require(fits, || format!("the inputs of {name} do not fit {}", function.name()))?;
        // The backward function takes a gradient for each output, so each needs a reader.
        let is_read = |output| {
            self.calls
                .iter()
                .any(|later| later.skips.contains(&Skip::Output { call: index, output }))
        };
        require((1..function.outputs().len()).all(is_read), || {
            format!("an output of {name} is never read")
        })?;
        let first = self.calls.iter().find(|other| other.function == call.function).unwrap_or(call);
        require(self.trainable_params(first) == self.trainable_params(call), || {
            let other = &first.name;
            format!("{name} and {other} share a function, so they must freeze the same inputs")
        })
    }

    fn trainable_params(&self, call: &Call) -> Vec<bool> {
        call.params.iter().map(|&id| self.param(id).trainable).collect()
    }
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(otherwise())) }
}
