//! Runs a command beside one cluster, which every test that the command starts then shares.

use std::{
    env,
    process::{Command, ExitCode},
};

use mountwarden_test_cluster::Cluster;

fn main() -> ExitCode {
    let mut args = env::args_os().skip(1);
    let Some(program) = args.next() else {
        eprintln!("Usage: mountwarden-test-cluster COMMAND [ARGUMENT]...");
        return ExitCode::from(2);
    };
    let cluster = Cluster::start();
    let shared = cluster.iter().map(|it| (Cluster::VARIABLE, it.admin_kubeconfig()));
    match Command::new(&program).args(args).envs(shared).status() {
        Ok(status) => {
            status.code().and_then(|code| code.try_into().ok()).map_or(ExitCode::FAILURE, u8::into)
        }
        Err(error) => {
            eprintln!("can't start {}: {error}", program.display());
            ExitCode::from(2)
        }
    }
}
