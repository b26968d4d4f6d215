//! Finds out which engine this machine has, if any.

use objc2::msg_send;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::foundation::{Object, text};
use super::framework::{
    ARCHITECTURE, BUILD, CORES, ENGINES, Framework, HAS_ENGINE, IS_VIRTUAL, SUBTYPE,
};
use super::unavailable;
use crate::{Chip, DriverError, DriverInfo};

/// The answers of `_ANEDeviceInfo`. Older systems lack some of its methods.
pub struct DeviceFacts {
    has_engine: Option<bool>,
    is_virtual: Option<bool>,
    engines: Option<u32>,
    cores: Option<u32>,
    subtype: Option<String>,
    architecture: Option<String>,
    build: Option<String>,
}

impl DeviceFacts {
    pub fn read(api: &Framework) -> Self {
        let string = |answer: Option<Object>| answer.as_deref().and_then(text);
        // SAFETY: `offering` has checked that each method exists and has this result.
        unsafe {
            Self {
                has_engine: api.offering(&HAS_ENGINE).map(|it| msg_send![it, hasANE]),
                is_virtual: api.offering(&IS_VIRTUAL).map(|it| msg_send![it, isVirtualMachine]),
                engines: api.offering(&ENGINES).map(|it| msg_send![it, numANEs]),
                cores: api.offering(&CORES).map(|it| msg_send![it, numANECores]),
                subtype: api.offering(&SUBTYPE).and_then(|it| string(msg_send![it, aneSubType])),
                architecture: api
                    .offering(&ARCHITECTURE)
                    .and_then(|it| string(msg_send![it, aneArchitectureType])),
                build: api.offering(&BUILD).and_then(|it| string(msg_send![it, buildVersion])),
            }
        }
    }

    pub fn rows(self) -> Vec<(&'static str, String)> {
        let rows = [
            ("hasANE", self.has_engine.map(|value| value.to_string())),
            ("isVirtualMachine", self.is_virtual.map(|value| value.to_string())),
            ("numANEs", self.engines.map(|value| value.to_string())),
            ("numANECores", self.cores.map(|value| value.to_string())),
            ("aneSubType", self.subtype),
            ("aneArchitectureType", self.architecture),
            ("buildVersion", self.build),
        ];
        rows.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// The engine, or why it cannot be used.
    pub fn engine(self) -> Result<DriverInfo, DriverError> {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let brand = system.cpus().first().map_or("an unknown chip", |cpu| cpu.brand());
        if self.is_virtual == Some(true) || brand.contains("(Virtual)") {
            return Err(unavailable("this is a virtual machine, which has no Neural Engine (R50)"));
        }
        if self.has_engine == Some(false) {
            return Err(unavailable("the system reports no Neural Engine"));
        }
        let version = System::os_version().unwrap_or_else(|| "of unknown version".into());
        let build = self.build.map(|build| format!(" ({build})")).unwrap_or_default();
        Ok(DriverInfo {
            chip: chip(brand, self.subtype.or(self.architecture).as_deref()),
            chip_name: brand.into(),
            os: format!("macOS {version}{build}"),
            simulated: false,
        })
    }
}

/// The brand decides, as reports disagree on which engine a base M5 has. `h13` is M1's engine.
fn chip(brand: &str, engine: Option<&str>) -> Chip {
    let number_after = |name: &str, prefix: &str| -> Option<usize> {
        name.strip_prefix(prefix)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    let generation =
        number_after(brand, "Apple M").or_else(|| number_after(engine?, "h")?.checked_sub(12));
    generation.and_then(|n| Chip::ALL.get(n.checked_sub(1)?).copied()).unwrap_or(Chip::NEWEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_brand_then_the_engine_names_the_chip_and_an_unknown_one_is_the_newest() {
        assert_eq!(chip("Apple M1", None), Chip::M1);
        assert_eq!(chip("Apple M2 Max", Some("h14")), Chip::M2);
        assert_eq!(chip("Apple M5", Some("h16")), Chip::M5);
        assert_eq!(chip("Apple M6 Pro", None), Chip::M6);
        assert_eq!(chip("Apple A17 Pro", Some("h16g")), Chip::M4);
        assert_eq!(chip("Apple M10 Ultra", Some("h13")), Chip::NEWEST);
        assert_eq!(chip("", Some("unheard of")), Chip::NEWEST);
    }
}
