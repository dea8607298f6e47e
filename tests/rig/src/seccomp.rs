//! Takes system calls away from a thread, as an older kernel or a container's profile does.

use std::collections::BTreeMap;

use nix::{errno::Errno, libc};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The number of statmount, on every architecture.
pub const STATMOUNT: i64 = 457;
/// The same for listmount.
pub const LISTMOUNT: i64 = 458;

/// From now on these calls don't exist for the calling thread, and for all that it starts.
pub fn remove(calls: &[libc::c_long]) {
    refuse(calls, Errno::ENOSYS);
}

/// As [`remove`], but each call fails with `errno`.
pub fn refuse(calls: &[libc::c_long], errno: Errno) {
    apply(calls.iter().map(|&call| (call, Vec::new())).collect(), errno);
}

/// As [`refuse`], for one call, and only where its first argument is one of these.
pub fn refuse_commands(call: libc::c_long, commands: &[u64], errno: Errno) {
    refuse_if(call, 0, commands.iter().map(|&command| (SeccompCmpOp::Eq, command)), errno);
}

/// Makes `move_mount` refuse `MOVE_MOUNT_BENEATH`, as it does before Linux 6.5.
pub fn refuse_mounting_beneath() {
    const BENEATH: u64 = 0x200;
    refuse_if(libc::SYS_move_mount, 4, [(SeccompCmpOp::MaskedEq(BENEATH), BENEATH)], Errno::EINVAL);
}

fn refuse_if(
    call: libc::c_long,
    argument: u8,
    tests: impl IntoIterator<Item = (SeccompCmpOp, u64)>,
    errno: Errno,
) {
    let rule = |(operator, value)| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value);
        condition.and_then(|it| SeccompRule::new(vec![it])).expect("the rule is sound")
    };
    apply([(call, tests.into_iter().map(rule).collect())].into(), errno);
}

fn apply(rules: BTreeMap<i64, Vec<SeccompRule>>, errno: Errno) {
    let machine = std::env::consts::ARCH.try_into().expect("seccomp knows this architecture");
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        machine,
    );
    let program = filter.and_then(BpfProgram::try_from).expect("the filter is sound");
    seccompiler::apply_filter(&program).expect("a thread may filter its own calls");
}
