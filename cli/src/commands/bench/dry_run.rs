//! Workloads as other programs take them: described in full, and with their inputs as case files.

use std::{collections::HashSet, fs, path::Path};

use heedful::Error;
use heedful_benches::speed::Workload;

use crate::{Options, destination, failure::Outcome, output};

pub fn print<'a>(
    workloads: impl Iterator<Item = &'a Workload>,
    folder: Option<&Path>,
    options: &Options,
) -> Outcome {
    if let Some(folder) = folder {
        destination::check_folder(folder)?;
        fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))?;
    }
    let (mut taken, mut rows) = (HashSet::new(), Vec::new());
    for workload in workloads {
        let mut fields = workload.fields();
        fields.insert("operations".into(), workload.operations().into());
        fields.insert("bytes".into(), workload.bytes().into());
        if let Some(folder) = folder {
            let path =
                folder.join(destination::file_stem(&workload.name, &mut taken) + ".safetensors");
            workload.save_case(&path)?;
            fields.insert("case".into(), path.display().to_string().into());
        }
        rows.push(fields.into());
    }
    output::records(options.json, &["name", "case", "operations", "bytes"], 2, &rows);
    Ok(())
}
