//! One statement's arguments, taken one by one and decoded.

use super::{Result, Typed};
use crate::graph::{Graph, Value};
use crate::rules::{ARGUMENTS, R17, R18, TYPES};
use crate::{DType, Data, Diagnostic, Name, Span, Type};

/// The most items in an argument's list, and the most results of one op.
pub(super) const MAX_LIST: usize = 4096;

/// An argument with its names resolved.
pub(crate) struct Binding<'a> {
    pub key: &'a Name,
    pub values: Vec<Value>,
    pub span: Span,
}

/// An op with its arguments.
pub(crate) struct Call<'a> {
    pub(super) graph: &'a Graph,
    pub(super) op: &'a Name,
    bindings: Vec<Binding<'a>>,
    taken: Vec<bool>,
    operands: Vec<Value>,
}

impl<'a> Call<'a> {
    pub fn new(graph: &'a Graph, op: &'a Name, bindings: Vec<Binding<'a>>) -> Self {
        Self { graph, op, taken: vec![false; bindings.len()], bindings, operands: Vec::new() }
    }

    /// The results, and the tensors that they are computed from.
    pub fn infer(mut self) -> Result<(Vec<Typed>, Vec<Value>)> {
        let results = self.results()?;
        let Some(spare) = self.taken.iter().position(|taken| !taken) else {
            return Ok((results, self.operands));
        };
        let Name { text: key, span } = self.bindings[spare].key;
        let message = match self.position(key) {
            Some(first) if first < spare => format!("`{key}` is passed twice"),
            _ => format!("`{}` takes no argument `{key}` here", self.op.text),
        };
        Err(Diagnostic::error(&ARGUMENTS, *span, message))
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.bindings.iter().position(|binding| binding.key.text == key)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.position(key).is_some()
    }

    /// Fails at the argument `key` unless `holds`. The message continues "`key` of `op` ...".
    pub(super) fn require(
        &self,
        holds: bool,
        key: &str,
        fault: impl FnOnce() -> String,
    ) -> Result<()> {
        if holds { Ok(()) } else { Err(self.fault(key, &fault())) }
    }

    pub(super) fn fault(&self, key: &str, fault: &str) -> Diagnostic {
        let span = self.position(key).map_or(self.op.span, |index| self.bindings[index].span);
        Diagnostic::error(&TYPES, span, format!("`{key}` of `{}` {fault}", self.op.text))
    }

    fn take_all(&mut self, key: &str) -> Result<Vec<Value>> {
        let Some(index) = self.position(key) else {
            let rule = match (self.op.text.as_str(), key) {
                ("concat", "axis" | "interleave") => &R17,
                ("gelu", "mode") | ("rsqrt" | "log" | "inverse", "epsilon") => &R18,
                _ => &ARGUMENTS,
            };
            let message = format!("`{}` needs the argument `{key}`", self.op.text);
            return Err(Diagnostic::error(rule, self.op.span, message));
        };
        self.taken[index] = true;
        Ok(self.bindings[index].values.clone())
    }

    fn take(&mut self, key: &str) -> Result<Value> {
        match self.take_all(key)?[..] {
            [value] => Ok(value),
            _ => Err(self.fault(key, "must be one value, not a tuple")),
        }
    }

    /// Decodes an argument with `decode` if it is there.
    pub(super) fn optional<T>(
        &mut self,
        key: &str,
        decode: impl FnOnce(&mut Self, &str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.has(key).then(|| decode(self, key)).transpose()
    }

    /// Operands, whose elements are read when the op runs.
    pub(super) fn tensors(&mut self, key: &str) -> Result<Vec<Value>> {
        let values = self.take_all(key)?;
        self.require(!values.is_empty(), key, || "is empty".into())?;
        for &value in &values {
            let ty = &self.graph[value].ty;
            let numbers = ty.dtype != DType::String && ty.elements() > 0;
            self.require(numbers, key, || format!("must hold numbers, but is {ty}"))?;
        }
        self.operands.extend(&values);
        Ok(values)
    }

    pub(super) fn tensor(&mut self, key: &str) -> Result<(Value, &'a Type)> {
        let value = self.take(key)?;
        self.tensors(key)?;
        Ok((value, &self.graph[value].ty))
    }

    pub(super) fn floats(&mut self, key: &str) -> Result<(Value, &'a Type)> {
        let (value, ty) = self.tensor(key)?;
        self.require(ty.dtype.is_float(), key, || format!("must hold floats, but is {ty}"))?;
        Ok((value, ty))
    }

    /// An operand whose elements are of type `dtype`.
    pub(super) fn tensor_of(&mut self, key: &str, dtype: DType) -> Result<(Value, &'a Type)> {
        let (value, ty) = self.tensor(key)?;
        self.require(ty.dtype == dtype, key, || format!("must hold {dtype}, but is {ty}"))?;
        Ok((value, ty))
    }

    /// An operand of exactly this type, if it is there.
    pub(super) fn optional_exactly(&mut self, key: &str, wanted: &Type) -> Result<Option<Value>> {
        self.optional(key, |call, key| {
            let (value, ty) = call.tensor(key)?;
            call.require(ty == wanted, key, || format!("must be {wanted}, but is {ty}"))?;
            Ok(value)
        })
    }

    /// An argument that is written out in the text, with a rank of `rank`.
    fn written<T>(
        &mut self,
        key: &str,
        (rank, wanted): (usize, &str),
        decode: impl FnOnce(&'a Data, DType) -> Option<T>,
    ) -> Result<T> {
        let value = self.take(key)?;
        let ty = &self.graph[value].ty;
        self.require(ty.elements() <= MAX_LIST, key, || format!("has over {MAX_LIST} items"))?;
        let data = self.graph.data(value).filter(|_| ty.rank() == rank);
        data.and_then(|data| decode(data, ty.dtype)).ok_or_else(|| {
            self.fault(key, &format!("must be a const {wanted} written in the text; it is {ty}"))
        })
    }

    pub(super) fn flag(&mut self, key: &str) -> Result<bool> {
        self.written(key, (0, "bool"), |data, _| bools(data)?.first().copied())
    }

    pub(super) fn flags(&mut self, key: &str) -> Result<&'a [bool]> {
        self.written(key, (1, "list of bool"), |data, _| bools(data))
    }

    pub(super) fn int(&mut self, key: &str) -> Result<i64> {
        self.written(key, (0, "int32"), |data, dtype| ints(data, dtype)?.first().copied())
    }

    pub(super) fn ints(&mut self, key: &str) -> Result<&'a [i64]> {
        self.written(key, (1, "list of int32"), ints)
    }

    pub(super) fn float(&mut self, key: &str) -> Result<f32> {
        self.written(key, (0, "float"), |data, _| match data {
            Data::Floats(all) => all.first().copied(),
            _ => None,
        })
    }

    pub(super) fn string(&mut self, key: &str) -> Result<&'a String> {
        self.written(key, (0, "string"), |data, _| match data {
            Data::Strings(all) => all.first(),
            _ => None,
        })
    }

    /// What a string argument stands for, among `choices`.
    pub(super) fn choice<T: Copy>(&mut self, key: &str, choices: &[(T, &str)]) -> Result<T> {
        let text = self.string(key)?;
        let chosen = choices.iter().find(|(_, name)| name == text).map(|(meaning, _)| *meaning);
        chosen.ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(_, name)| name).collect();
            self.fault(key, &format!("is {text:?}, but must be one of {names:?}"))
        })
    }

    /// Exactly `count` integers.
    pub(super) fn ints_of(&mut self, key: &str, count: usize) -> Result<&'a [i64]> {
        let all = self.ints(key)?;
        self.require(all.len() == count, key, || format!("is {all:?}, but needs {count} numbers"))?;
        Ok(all)
    }

    /// Exactly `count` integers of at least `least`.
    pub(super) fn sizes(&mut self, key: &str, count: usize, least: i64) -> Result<Vec<usize>> {
        let all = self.ints_of(key, count)?;
        let fits = all.iter().all(|&size| size >= least);
        self.require(fits, key, || format!("is {all:?}, but each must be at least {least}"))?;
        Ok(all.iter().map(|&size| size as usize).collect())
    }

    fn wrap(&self, key: &str, axis: i64, rank: usize) -> Result<usize> {
        let inside = (-(rank as i64)..rank as i64).contains(&axis);
        self.require(inside, key, || format!("names axis {axis} of a tensor of rank {rank}"))?;
        Ok(axis.rem_euclid(rank as i64) as usize)
    }

    pub(super) fn axis(&mut self, key: &str, rank: usize) -> Result<usize> {
        let axis = self.int(key)?;
        self.wrap(key, axis, rank)
    }

    /// Distinct axes, in the order given.
    pub(super) fn axes(&mut self, key: &str, rank: usize) -> Result<Vec<usize>> {
        let mut axes = Vec::new();
        for &axis in self.ints(key)? {
            let axis = self.wrap(key, axis, rank)?;
            self.require(!axes.contains(&axis), key, || format!("names axis {axis} twice"))?;
            axes.push(axis);
        }
        Ok(axes)
    }

    /// For each axis, whether `key` names it.
    pub(super) fn marks(&mut self, key: &str, rank: usize) -> Result<Vec<bool>> {
        let axes = self.axes(key, rank)?;
        Ok((0..rank).map(|axis| axes.contains(&axis)).collect())
    }

    /// The shape that `shape`, of the argument `key`, and `other` both stretch to.
    pub(super) fn broadcast(
        &self,
        key: &str,
        shape: &[usize],
        other: &[usize],
    ) -> Result<Vec<usize>> {
        let size = |of: &[usize], back: usize| of.iter().rev().nth(back).copied().unwrap_or(1);
        let stretched = |back| match (size(shape, back), size(other, back)) {
            (a, b) if a == b || a == 1 || b == 1 => Ok(a.max(b)),
            _ => Err(self.fault(key, &format!("does not broadcast: {shape:?} with {other:?}"))),
        };
        (0..shape.len().max(other.len())).rev().map(stretched).collect()
    }
}

fn bools(data: &Data) -> Option<&[bool]> {
    if let Data::Bools(all) = data { Some(all) } else { None }
}

fn ints(data: &Data, dtype: DType) -> Option<&[i64]> {
    if let (Data::Ints(all), DType::Int32) = (data, dtype) { Some(all) } else { None }
}

/// The sizes of the axes whose mark equals `mark`.
pub(super) fn marked(shape: &[usize], marks: &[bool], mark: bool) -> Vec<usize> {
    shape.iter().zip(marks).filter(|(_, is)| **is == mark).map(|(size, _)| *size).collect()
}
