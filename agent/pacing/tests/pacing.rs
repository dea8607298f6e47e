//! Pacing, on a paused clock.

use std::time::Duration;

use mountwarden_pacing::{BackgroundTask, Backoff, Pace, Throttle};
use tokio::time::{Instant, sleep, timeout};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[test]
fn the_rest_follows_the_last_cost_within_its_bounds() {
    let (mut throttle, now) = (Throttle::new(Pace::new(200, ms(50), ms(5000))), Instant::now());
    assert_eq!(throttle.due(), None);
    throttle.request(now + ms(9000));
    throttle.request(now);
    assert!(throttle.is_due(now));
    for (cost, rest) in [(10, 2000), (1000, 5000), (0, 50)] {
        throttle.charge(now, ms(cost));
        assert_eq!(throttle.due(), Some(now + ms(rest)));
    }
    throttle.begin();
    assert_eq!(throttle.due(), None);
}

#[test]
fn scans_run_freely_for_a_burst_and_then_take_a_hundredth_of_the_time() {
    let (mut throttle, start) = (Throttle::new(Pace::SCAN), Instant::now());
    let mut now = start;
    let starts = [(); 6].map(|()| {
        now = throttle.ready_at(now);
        throttle.charge(now, ms(100));
        (now - start).as_secs()
    });
    assert_eq!(starts, [0, 0, 0, 0, 10, 20]);
}

#[test]
fn a_backoff_doubles_ends_and_restarts() {
    let mut backoff = Backoff::new(ms(200), ms(1000));
    assert_eq!(Vec::from_iter(&mut backoff), [ms(200), ms(400), ms(800)]);
    backoff.restart();
    assert_eq!(backoff.next(), Some(ms(200)));
}

#[tokio::test(start_paused = true)]
async fn requests_during_a_run_share_one_more_run_after_the_rest() {
    let (mut task, start) = (BackgroundTask::default(), Instant::now());
    task.start(start, sleep(ms(100)));
    task.request(start);
    task.request(start + ms(50));
    assert!(!task.is_due(start));
    task.wake().await;
    assert_eq!((task.take(), start.elapsed()), (Some(()), ms(100)));
    task.wake().await;
    assert_eq!(start.elapsed(), ms(1100));
    assert!(task.is_due(Instant::now()));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_nobody_requests_never_wakes() {
    let mut task = BackgroundTask::<()>::default();
    assert!(timeout(Duration::from_secs(86_400), task.wake()).await.is_err() && task.is_idle());
}
