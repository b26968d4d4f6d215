//! Reads the order and the strides of a loaded program's ports from its `modelAttributes`.

use objc2::runtime::AnyObject;

use super::foundation::{Object, count, entry, items, text};
use crate::{DriverError, Element, ErrorKind, Port};

/// The inputs and the outputs, each in index order.
pub fn read(attributes: Option<&AnyObject>) -> Result<(Vec<Port>, Vec<Port>), DriverError> {
    let both = || -> Result<_, String> {
        let attributes = attributes.ok_or("there are none")?;
        Ok((side(attributes, "Input")?, side(attributes, "Output")?))
    };
    both().map_err(|cause| {
        let message = format!("the attributes of the compiled program are not usable: {cause}");
        DriverError::new(ErrorKind::Refused, message)
    })
}

fn field<T>(
    dictionary: &AnyObject,
    key: &str,
    read: impl FnOnce(&AnyObject) -> Option<T>,
) -> Result<T, String> {
    let value = entry(dictionary, key).ok_or_else(|| format!("{key} is missing"))?;
    read(&value).ok_or_else(|| format!("{key} has an unexpected value"))
}

fn variable(symbol: &AnyObject) -> Option<String> {
    let symbol = text(symbol)?;
    Some(symbol.strip_suffix("@output").unwrap_or(&symbol).into())
}

fn side(attributes: &AnyObject, side: &str) -> Result<Vec<Port>, String> {
    let description =
        entry(attributes, "ANEFModelDescription").ok_or("ANEFModelDescription is missing")?;
    let symbols = field(&description, &format!("kANEFModel{side}SymbolsArrayKey"), |symbols| {
        items(symbols)?.iter().map(|symbol| variable(symbol)).collect::<Option<Vec<_>>>()
    })?;
    let network = field(attributes, "NetworkStatusList", |list| items(list)?.into_iter().next())?;
    let layouts = field(&network, &format!("Live{side}List"), items)?;
    if layouts.len() != symbols.len() {
        return Err(format!("{} symbols have {} layouts", symbols.len(), layouts.len()));
    }
    // Reports pair the two lists by name or by position. Names are safer where they all match.
    let layout_named = |name: &String| {
        let under =
            |key| layouts.iter().find(|layout| field(layout, key, variable).as_ref() == Ok(name));
        under("Symbol").or_else(|| under("Name"))
    };
    let by_name: Option<Vec<&Object>> = symbols.iter().map(layout_named).collect();
    let paired = by_name.unwrap_or_else(|| layouts.iter().collect());
    let read = |(name, layout): (&String, &Object)| {
        port(name, layout).map_err(|cause| format!("in port {name}, {cause}"))
    };
    symbols.iter().zip(paired).map(read).collect()
}

fn port(name: &str, layout: &AnyObject) -> Result<Port, String> {
    let size = |key| field(layout, key, |value| count(value).filter(|&size| size > 0));
    let element = match field(layout, "Type", text)?.as_str() {
        "Float16" => Element::F16,
        "Float32" => Element::F32,
        other => return Err(format!("the type is {other}")),
    };
    for key in ["Depth", "Interleave"] {
        if let Ok(value @ 2..) = size(key) {
            return Err(format!("{key} is {value}, and only 1 is supported"));
        }
    }
    let shape = [size("Batches")?, size("Channels")?, size("Height")?, size("Width")?];
    let strides = [size("BatchStride")?, size("PlaneStride")?, size("RowStride")?];
    // From the row outwards, each stride must clear all that lies inside it.
    let [batches, channels, height, width] = shape.map(|size| size as u128);
    let [batch, plane, row] = strides.map(|stride| stride as u128);
    let mut extent = width * element.bytes() as u128;
    for (size, stride) in [(height, row), (channels, plane)] {
        if size > 1 && stride < extent {
            return Err(format!("the strides {strides:?} overlap for shape {shape:?}"));
        }
        extent += (size - 1) * stride;
    }
    if batch < extent || usize::try_from(batches * batch).is_err() {
        return Err(format!("the strides {strides:?} do not fit shape {shape:?}"));
    }
    Ok(Port { name: name.into(), element, shape, strides })
}
