//! The plugin as a program of its own, for a machine that runs no agent.

fn main() -> std::process::ExitCode {
    mountwarden_kubectl::run().unwrap_or_else(|error| mountwarden_output::complain(&error))
}
