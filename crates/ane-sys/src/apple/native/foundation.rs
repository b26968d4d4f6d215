//! The few Foundation values that the private API takes and returns.
//!
//! A message of the wrong kind raises an exception that would abort the process, so every reader
//! checks the class of its object first.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;

use objc2::msg_send;
use objc2::rc::Retained;
use objc2::runtime::{AnyClass, AnyObject};

use super::failed;
use crate::{DriverError, ErrorKind};

pub type Object = Retained<AnyObject>;

pub const NIL: Option<&AnyObject> = None;

unsafe extern "C" {
    safe fn NSTemporaryDirectory() -> *mut AnyObject;
}

fn class(name: &CStr) -> &'static AnyClass {
    AnyClass::get(name).expect("objc2 links Foundation")
}

fn is_a(object: &AnyObject, name: &CStr) -> bool {
    // SAFETY: every object answers this.
    unsafe { msg_send![object, isKindOfClass: class(name)] }
}

pub fn string(text: &str) -> Object {
    let text = CString::new(text).expect("our keys hold no NUL");
    // SAFETY: the text is UTF-8 and ends in NUL, and the method copies it.
    unsafe { msg_send![class(c"NSString"), stringWithUTF8String: text.as_ptr()] }
}

pub fn number(value: usize) -> Object {
    // SAFETY: `NSUInteger` is `usize`.
    unsafe { msg_send![class(c"NSNumber"), numberWithUnsignedInteger: value] }
}

/// A copy of `bytes`. It avoids `dataWithBytes:length:`, whose encoding under GCC objc2 rejects.
pub fn data(bytes: &[u8]) -> Result<Object, DriverError> {
    // SAFETY: `NSUInteger` is `usize`, and the result is an object or nil.
    let data: Option<Object> =
        unsafe { msg_send![class(c"NSMutableData"), dataWithLength: bytes.len()] };
    let data = data.ok_or_else(|| {
        DriverError::new(ErrorKind::OutOfResources, format!("no memory for {} bytes", bytes.len()))
    })?;
    if !bytes.is_empty() {
        // SAFETY: the new object owns exactly this many bytes, and nothing else refers to it.
        unsafe {
            let start: *mut c_void = msg_send![&data, mutableBytes];
            start.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
    }
    Ok(data)
}

pub fn array(items: impl IntoIterator<Item = Object>) -> Object {
    // SAFETY: the array takes any object that is not nil, and retains it.
    unsafe {
        let array: Object = msg_send![class(c"NSMutableArray"), array];
        for item in items {
            let () = msg_send![&array, addObject: &*item];
        }
        array
    }
}

pub fn dictionary<const N: usize>(entries: [(&str, Object); N]) -> Object {
    // SAFETY: the dictionary takes any object that is not nil under a string, and retains it.
    unsafe {
        let dictionary: Object = msg_send![class(c"NSMutableDictionary"), dictionary];
        for (key, value) in entries {
            let () = msg_send![&dictionary, setObject: &*value, forKey: &*string(key)];
        }
        dictionary
    }
}

/// The text of a string.
pub fn text(object: &AnyObject) -> Option<String> {
    is_a(object, c"NSString").then_some(())?;
    // SAFETY: it is a string, whose characters end in NUL and last until the pool drains.
    unsafe {
        let start: *const c_char = msg_send![object, UTF8String];
        (!start.is_null()).then(|| CStr::from_ptr(start).to_string_lossy().into_owned())
    }
}

/// The value of a number that is not negative.
pub fn count(object: &AnyObject) -> Option<usize> {
    is_a(object, c"NSNumber").then_some(())?;
    // SAFETY: it is a number.
    let value: i64 = unsafe { msg_send![object, longLongValue] };
    value.try_into().ok()
}

/// The items of an array.
pub fn items(object: &AnyObject) -> Option<Vec<Object>> {
    is_a(object, c"NSArray").then_some(())?;
    // SAFETY: it is an array, and each index is under its count.
    unsafe {
        let length: usize = msg_send![object, count];
        Some((0..length).map(|index| msg_send![object, objectAtIndex: index]).collect())
    }
}

/// A dictionary's value for a key.
pub fn entry(object: &AnyObject, key: &str) -> Option<Object> {
    is_a(object, c"NSDictionary").then_some(())?;
    // SAFETY: it is a dictionary, and the result is an object or nil.
    unsafe { msg_send![object, objectForKey: &*string(key)] }
}

/// An `NSError`'s domain, code and whole description, which includes the errors under it.
pub fn error_parts(object: &AnyObject) -> Option<(String, isize, String)> {
    is_a(object, c"NSError").then_some(())?;
    // SAFETY: it is an error, and these are its getters.
    let (domain, code, description): (Option<Object>, isize, Option<Object>) = unsafe {
        (msg_send![object, domain], msg_send![object, code], msg_send![object, description])
    };
    let read = |part: Option<Object>| part.as_deref().and_then(text).unwrap_or_default();
    Some((read(domain), code, read(description)))
}

/// The folder that the framework takes for temporary files. `TMPDIR` need not agree with it.
pub fn temporary_folder() -> Result<PathBuf, DriverError> {
    // SAFETY: the result is nil or an object that lasts until the pool drains.
    let path = unsafe { NSTemporaryDirectory().as_ref() };
    path.and_then(text).map(PathBuf::from).ok_or_else(|| failed("there is no temporary folder"))
}
