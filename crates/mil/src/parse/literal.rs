//! Types and the values written after them.

use half::f16;

use super::tokens::{Result, Tokens, error};
use crate::rules::R24;
use crate::{DType, Data, Diagnostic, Literal, MAX_ELEMENTS, MAX_RANK, Span, Type, blob};

impl Tokens<'_> {
    pub(super) fn at_type(&self) -> bool {
        self.peek_word() == "tensor" || self.peek_word().parse::<DType>().is_ok()
    }

    fn dtype(&mut self) -> Result<DType> {
        let word = self.peek_word();
        let dtype = word.parse().map_err(|_| self.expected("a type such as `fp16`"))?;
        self.eat(word);
        Ok(dtype)
    }

    pub(super) fn ty(&mut self) -> Result<Type> {
        let start = self.position();
        if !self.eat("tensor") {
            return Ok(Type::new(self.dtype()?, []));
        }
        self.expect(&["<"])?;
        let dtype = self.dtype()?;
        self.expect(&[","])?;
        let ty = Type::new(dtype, self.list(["[", "]"], Self::size)?);
        self.expect(&[">"])?;
        let fault = if ty.rank() > MAX_RANK {
            format!("a rank of {} is above the limit of {MAX_RANK}", ty.rank())
        } else if ty.elements() > MAX_ELEMENTS {
            format!("this type has more than {MAX_ELEMENTS} elements, which is the limit")
        } else if ty.rank() > 1 && ty.elements() == 0 {
            "this type has an axis of size 0".into()
        } else {
            return Ok(ty);
        };
        Err(error(self.since(start), fault))
    }

    fn size(&mut self) -> Result<usize> {
        let start = self.position();
        if self.eat("?") {
            return Err(Diagnostic::error(&R24, self.since(start), "sizes must be static"));
        }
        self.number("a size", |text| text.parse().ok())
    }

    pub(super) fn literal(&mut self) -> Result<Literal> {
        let start = self.position();
        let ty = self.literal_type()?;
        let data = if self.eat("BLOBFILE") { self.blob(&ty, start)? } else { self.elements(&ty)? };
        self.expect(&[")"])?;
        Ok(Literal { ty, data, span: self.since(start) })
    }

    /// A literal up to its opening bracket.
    fn literal_type(&mut self) -> Result<Type> {
        if !self.at_type() {
            return Err(self.expected("a value with its type, such as `int32(1)`"));
        }
        let ty = self.ty()?;
        self.expect(&["("])?;
        Ok(ty)
    }

    fn blob(&mut self, ty: &Type, start: usize) -> Result<Data> {
        if !blob::holds(ty.dtype) {
            let message = format!("a weight file cannot hold {}", ty.dtype);
            return Err(error(self.since(start), message));
        }
        let (mut path, mut offset) = (None, None);
        self.list(["(", ")"], |tokens| {
            let key = tokens.name("`path` or `offset`")?;
            tokens.expect(&["="])?;
            let scalar = tokens.literal_type()?;
            match (key.text.as_str(), scalar.dtype, scalar.rank()) {
                ("path", DType::String, 0) if path.is_none() => path = Some(tokens.string()?),
                ("offset", DType::Uint64, 0) if offset.is_none() => {
                    offset = Some(tokens.number("an offset", |text| text.parse().ok())?);
                }
                _ => return Err(blob_form(key.span)),
            }
            tokens.expect(&[")"])
        })?;
        let (path, offset) = path.zip(offset).ok_or_else(|| blob_form(self.since(start)))?;
        Ok(Data::Blob { path, offset })
    }

    fn elements(&mut self, ty: &Type) -> Result<Data> {
        let shape = &ty.shape;
        Ok(match (ty.dtype, ty.dtype.range()) {
            (dtype, Some(range)) => {
                let wanted = format!("a whole number that fits {dtype}");
                let decode = |text: &str| text.parse().ok().filter(|int| range.contains(int));
                Data::Ints(self.nested(shape, &|tokens| tokens.number(&wanted, decode))?)
            }
            (DType::Bool, _) => Data::Bools(self.nested(shape, &|tokens| {
                tokens.number("`true` or `false`", |text| text.parse().ok())
            })?),
            (DType::String, _) => Data::Strings(self.nested(shape, &Self::string)?),
            (dtype, None) => Data::Floats(self.nested(shape, &|tokens| {
                let value = tokens.number("a number", float)? as f32;
                Ok(if dtype == DType::Fp16 { f16::from_f32(value).to_f32() } else { value })
            })?),
        })
    }

    /// One pair of brackets for each axis, so the rank bounds the depth of the recursion.
    fn nested<T>(
        &mut self,
        shape: &[usize],
        element: &impl Fn(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let start = self.position();
        let (size, found, elements) = match shape {
            [] => return Ok(vec![element(self)?]),
            [size] => self.list(["[", "]"], element).map(|all| (size, all.len(), all))?,
            [size, inner @ ..] => {
                let rows = self.list(["[", "]"], |tokens| {
                    if !tokens.rest().starts_with('[') {
                        return Err(tokens.expected("`[`, since each axis has its own brackets"));
                    }
                    tokens.nested(inner, element)
                })?;
                (size, rows.len(), rows.into_iter().flatten().collect())
            }
        };
        if found != *size {
            let message = format!("this list has {found} items, but its type says {size}");
            return Err(error(self.since(start), message));
        }
        Ok(elements)
    }
}

fn blob_form(span: Span) -> Diagnostic {
    error(span, "expected `BLOBFILE(path = string(...), offset = uint64(...))`")
}

/// A decimal or hexadecimal float other than NaN.
fn float(text: &str) -> Option<f64> {
    let lower = text.to_ascii_lowercase();
    let Some((sign @ ("" | "+" | "-"), hex)) = lower.split_once("0x") else {
        return text.parse().ok().filter(|value: &f64| !value.is_nan());
    };
    let (digits, exponent) = hex.split_once('p').unwrap_or((hex, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    if !(1..=64).contains(&(whole.len() + fraction.len())) {
        return None;
    }
    let mut digits = whole.chars().chain(fraction.chars());
    let mantissa =
        digits.try_fold(0.0, |sum, digit| Some(sum * 16.0 + f64::from(digit.to_digit(16)?)))?;
    // Past these exponents every f32 is zero or infinite.
    let exponent = exponent.parse::<i32>().ok()?.clamp(-600, 600) - 4 * fraction.len() as i32;
    Some(mantissa * 2f64.powi(exponent) * if sign == "-" { -1.0 } else { 1.0 })
}
