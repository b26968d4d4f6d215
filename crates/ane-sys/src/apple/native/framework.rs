//! Loads the private framework, and checks each class and method before anything calls it.

use std::ffi::CStr;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_NOW};
use objc2::runtime::{AnyClass, Method, Sel};

use super::unavailable;
use crate::DriverError;
use crate::apple::Selector;

const DESCRIPTOR: &CStr = c"_ANEInMemoryModelDescriptor";
const MODEL: &CStr = c"_ANEInMemoryModel";
const SURFACE: &CStr = c"_ANEIOSurfaceObject";
const REQUEST: &CStr = c"_ANERequest";
const DEVICE: &CStr = c"_ANEDeviceInfo";

/// A private method as public reports give it.
pub struct Signature {
    class: &'static CStr,
    /// `+` for a method of the class, `-` for one of its objects.
    sign: char,
    selector: &'static CStr,
    /// The result, then the arguments, in the letters of [`passed_as`].
    types: &'static str,
}

const fn method(
    sign: char,
    class: &'static CStr,
    selector: &'static CStr,
    types: &'static str,
) -> Signature {
    Signature { class, sign, selector, types }
}

const REQUIRED: [Signature; 10] = [
    method('+', DESCRIPTOR, c"modelWithMILText:weights:optionsPlist:", "@@@@"),
    method('+', MODEL, c"inMemoryModelWithDescriptor:", "@@"),
    method('-', MODEL, c"hexStringIdentifier", "@"),
    method('-', MODEL, c"compileWithQoS:options:error:", "BI@^"),
    method('-', MODEL, c"loadWithQoS:options:error:", "BI@^"),
    method('-', MODEL, c"modelAttributes", "@"),
    method('-', MODEL, c"evaluateWithQoS:options:request:error:", "BI@@^"),
    method('-', MODEL, c"unloadWithQoS:error:", "BI^"),
    method('+', SURFACE, c"objectWithIOSurface:", "@^"),
    method(
        '+',
        REQUEST,
        c"requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:",
        "@@@@@@@@",
    ),
];

const CACHED: Signature = method('-', MODEL, c"compiledModelExists", "B");
const PURGE: Signature = method('-', MODEL, c"purgeCompiledModel", "v");
pub const HAS_ENGINE: Signature = method('+', DEVICE, c"hasANE", "B");
pub const IS_VIRTUAL: Signature = method('+', DEVICE, c"isVirtualMachine", "B");
pub const ENGINES: Signature = method('+', DEVICE, c"numANEs", "I");
pub const CORES: Signature = method('+', DEVICE, c"numANECores", "I");
pub const SUBTYPE: Signature = method('+', DEVICE, c"aneSubType", "@");
pub const ARCHITECTURE: Signature = method('+', DEVICE, c"aneArchitectureType", "@");
pub const BUILD: Signature = method('+', DEVICE, c"buildVersion", "@");

const OPTIONAL: [Signature; 9] =
    [CACHED, PURGE, HAS_ENGINE, IS_VIRTUAL, ENGINES, CORES, SUBTYPE, ARCHITECTURE, BUILD];

/// How a type travels in a call. Signs and the targets of pointers make no difference there.
fn passed_as(encoding: &CStr) -> char {
    let qualifiers = b"rnNoORV";
    match encoding.to_bytes().iter().find(|letter| !qualifiers.contains(letter)) {
        Some(b'B' | b'c' | b'C') => 'B',
        Some(b'i' | b'I') => 'I',
        Some(&other) => char::from(other),
        None => '?',
    }
}

impl Signature {
    fn find(&self) -> Option<&'static Method> {
        let (class, selector) = (AnyClass::get(self.class)?, Sel::register(self.selector));
        if self.sign == '+' {
            class.class_method(selector)
        } else {
            class.instance_method(selector)
        }
    }

    fn usable(&self) -> bool {
        self.find().is_some_and(|method| {
            // The first two arguments are the receiver and the selector.
            let argument = |at| method.argument_type(at).map(|encoding| passed_as(&encoding));
            let arguments = (2..method.arguments_count()).filter_map(argument);
            std::iter::once(passed_as(&method.return_type()))
                .chain(arguments)
                .eq(self.types.chars())
        })
    }

    fn survey(&self, required: bool) -> Selector {
        let encoding = self.find().and_then(|method| {
            // SAFETY: the runtime returns null, or text that lasts as long as the method.
            unsafe {
                let start = objc2::ffi::method_getTypeEncoding(method);
                (!start.is_null()).then(|| CStr::from_ptr(start).to_string_lossy().into_owned())
            }
        });
        let (class, selector) = (self.class.to_string_lossy(), self.selector.to_string_lossy());
        let name = format!("{}[{class} {selector}]", self.sign);
        Selector { name, required, encoding, usable: self.usable() }
    }

    fn problem(&self) -> Option<String> {
        match self.survey(true) {
            Selector { usable: true, .. } => None,
            _ if AnyClass::get(self.class).is_none() => {
                Some(format!("the class {} is missing", self.class.to_string_lossy()))
            }
            Selector { name, encoding: None, .. } => Some(format!("{name} is missing")),
            Selector { name, encoding: Some(encoding), .. } => {
                Some(format!("{name} has other types ({encoding})"))
            }
        }
    }
}

/// Proof that the library is loaded. It stays so, as a runtime cannot forget classes.
pub struct Framework(());

/// Proof that every required method exists with the types that we use.
#[derive(Clone, Copy)]
pub struct Classes {
    pub descriptor: &'static AnyClass,
    pub model: &'static AnyClass,
    pub surface: &'static AnyClass,
    pub request: &'static AnyClass,
    /// Whether a model answers `compiledModelExists`.
    pub has_cache: bool,
    /// Whether a model answers `purgeCompiledModel`.
    pub can_purge: bool,
}

impl Framework {
    pub fn load(path: &Path) -> Result<Self, DriverError> {
        // SAFETY: it is a system library, whose initialisers only register its classes.
        let library = unsafe { Library::open(Some(path), RTLD_NOW) }.map_err(|cause| {
            unavailable(format!("the Neural Engine framework did not load: {cause}"))
        })?;
        std::mem::forget(library);
        Ok(Self(()))
    }

    pub fn selectors(&self) -> Vec<Selector> {
        let required = REQUIRED.iter().map(|method| method.survey(true));
        required.chain(OPTIONAL.iter().map(|method| method.survey(false))).collect()
    }

    pub fn classes(&self) -> Result<Classes, DriverError> {
        let mut problems: Vec<String> = REQUIRED.iter().filter_map(Signature::problem).collect();
        problems.dedup();
        match [DESCRIPTOR, MODEL, SURFACE, REQUEST].map(AnyClass::get) {
            [Some(descriptor), Some(model), Some(surface), Some(request)]
                if problems.is_empty() =>
            {
                let (has_cache, can_purge) = (CACHED.usable(), PURGE.usable());
                Ok(Classes { descriptor, model, surface, request, has_cache, can_purge })
            }
            _ => Err(unavailable(format!(
                "this system's private Neural Engine API is not the one we know: {}",
                problems.join("; ")
            ))),
        }
    }

    /// The class to send an optional class method to, if it has that method.
    pub fn offering(&self, method: &Signature) -> Option<&'static AnyClass> {
        AnyClass::get(method.class).filter(|_| method.usable())
    }
}
