//! Compiles the double into shared libraries, so that the driver loads it as it would Apple's.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=objc");
    if env::var_os("CARGO_FEATURE_GNUSTEP").is_none() {
        return;
    }
    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let headers = run(Command::new("gnustep-config").arg("--variable=GNUSTEP_SYSTEM_HEADERS"));
    let library = |name: &str, arguments: &[&str]| {
        run(Command::new("gcc")
            .args(["-shared", "-fPIC", "-std=gnu11", "-Wall", "-Werror", "-fobjc-exceptions"])
            .args(["-fconstant-string-class=NSConstantString", "-isystem", headers.trim()])
            .args(["-o", &format!("{out}/lib{name}.so"), "-L", &out])
            .args(arguments)
            .args(["-lgnustep-base", "-lobjc"]));
    };
    library("double_system", &["objc/system.m"]);
    library("double_engine", &["objc/engine.m", "-ldouble_system"]);
    library("double_engine_changed", &["-DCHANGED_API", "objc/engine.m", "-ldouble_system"]);
    println!("cargo::rustc-link-search=native={out}");
    println!("cargo::rustc-link-lib=dylib=double_system");
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| {
        panic!("{command:?}: {cause}; install gobjc and libgnustep-base-dev")
    });
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
