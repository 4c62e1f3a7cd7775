//! Launches from several threads share a pool. The test has a process, and so rayon's global pool,
//! to itself.

use std::{
    sync::{Barrier, mpsc},
    thread,
    time::Duration,
};

use heedful_hal::{
    Device, Launch,
    cpu::{AmbientRayon, Block, Cpu, CpuSource},
};

/// Every thread of a launch, and the test's own, meet here twice.
static MEETING: Barrier = Barrier::new(3);

unsafe fn hold_the_thread(_: Block<'_>) {
    MEETING.wait();
    MEETING.wait();
}

fn launch_two_blocks(cpu: &Cpu, entry: unsafe fn(Block<'_>)) {
    let program = cpu.compile(&CpuSource::new(entry, 0)).unwrap();
    // SAFETY: these programs touch no memory.
    unsafe { cpu.launch(&program, Launch::new([2, 1, 1], &[], &mut [], &())) }.unwrap();
}

/// Whether `launch` ends while `long_launch` holds two threads, which are all that there are.
fn ends_during(long_launch: impl FnOnce() + Send, launch: impl FnOnce() + Send) -> bool {
    thread::scope(|scope| {
        scope.spawn(long_launch);
        MEETING.wait();
        let (ended, has_ended) = mpsc::channel();
        scope.spawn(move || {
            launch();
            ended.send(())
        });
        // Only a launch that would never end meets this limit.
        let has_ended = has_ended.recv_timeout(Duration::from_secs(300)).is_ok();
        MEETING.wait();
        has_ended
    })
}

#[test]
fn a_launch_does_not_wait_for_helpers_that_another_launch_holds() {
    let own = Cpu::builder().threads(2).build().unwrap();
    let long = || launch_two_blocks(&own, hold_the_thread);
    assert!(ends_during(long, || launch_two_blocks(&own, |_| ())));

    rayon::ThreadPoolBuilder::new().num_threads(2).build_global().unwrap();
    let ambient = Cpu::builder().executor(AmbientRayon).build().unwrap();
    let long = || rayon::scope(|_| launch_two_blocks(&ambient, hold_the_thread));
    assert!(ends_during(long, || launch_two_blocks(&ambient, |_| ())));
}
