//! The `heedful` command, with this port as its default device.

fn main() -> std::process::ExitCode {
    heedful_cli::main_with("static-shape", |_index| Ok(heedful_static_shape::StaticShape::new()))
}
