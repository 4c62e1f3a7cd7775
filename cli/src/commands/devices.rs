//! `heedful devices`: opens each device in turn, and reports it or why it is missing.

use comfy_table::Cell;
use heedful::{
    Device,
    dynamic::{DeviceName, Family},
    hal::{DeviceInfo, DeviceKind},
};
use serde_json::json;

use crate::{
    Options,
    device::Target,
    failure::{Outcome, Status},
    output,
};

pub fn run(options: &Options) -> Outcome {
    let open = |name: Target| {
        name.open(options.threads.first().copied(), options).map(|device| device.info().clone())
    };
    // A port with one device may pay no heed to the index, and would be listed for ever.
    let port = options.port.as_ref().map(|port| Target::Port { name: port.name, index: 0 });
    let mut found = Vec::from_iter(port.map(|name| (name, open(name).map_err(|it| it.message))));
    for &family in Family::ALL {
        for index in 0.. {
            let name = Target::Own(DeviceName::new(family, index));
            match open(name) {
                Ok(info) => found.push((name, Ok(info))),
                Err(failure) if failure.status == Status::BadInput => return Err(failure),
                Err(failure) => {
                    found.extend((index == 0).then_some((name, Err(failure.message))));
                    break;
                }
            }
        }
    }
    if options.json {
        found.iter().for_each(|(name, found)| output::json(&to_json(name, found)));
    } else {
        let rows = found.iter().map(|(name, found)| to_row(name, found));
        output::table(&["device", "status", "description"], 3, rows);
    }
    Ok(())
}

fn to_json(name: &Target, found: &Result<DeviceInfo, String>) -> serde_json::Value {
    match found {
        Ok(info) => json!({
            "device": name.to_string(),
            "available": true,
            "name": info.name,
            "driver": info.driver,
            "emulated": info.kind == DeviceKind::Emulated,
            "details": serde_json::Value::from_iter(info.details.iter().cloned()),
        }),
        Err(reason) => json!({ "device": name.to_string(), "available": false, "reason": reason }),
    }
}

fn to_row(name: &Target, found: &Result<DeviceInfo, String>) -> [Cell; 3] {
    let (status, description) = match found {
        Ok(info) => {
            let details = info.details.iter().map(|(name, value)| format!("\n{name}: {value}"));
            let emulated = info.kind == DeviceKind::Emulated;
            let status = if emulated { "emulated in software" } else { "available" };
            (status, info.name.clone() + &details.collect::<String>())
        }
        Err(reason) => ("missing", reason.clone()),
    };
    [Cell::new(name), output::verdict(status, found.is_ok()), Cell::new(description)]
}
