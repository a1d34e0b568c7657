use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::thread::{scope, sleep};
use std::time::Instant;

use super::*;

const LONG: Duration = Duration::from_secs(30);

type Met = Result<(Vec<u8>, Arc<dyn Alarm>)>;

/// The ranks of a job on this host, at a free port.
fn job(size: usize) -> Vec<Placement> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let job = rand::random::<u64>().to_string();
    let alike = Placement { size, local_size: size, port, job, ..Placement::alone() };
    (0..size).map(|rank| Placement { rank, local_rank: rank, ..alike.clone() }).collect()
}

fn meet_all(ranks: &[Placement], timeout: Duration, id: fn() -> Result<Vec<u8>>) -> Vec<Met> {
    scope(|scope| {
        let start = |rank| scope.spawn(move || meet(rank, timeout, id));
        let threads: Vec<_> = ranks.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn id() -> Result<Vec<u8>> {
    Ok(b"id".into())
}

fn alarms(ranks: &[Placement]) -> Vec<Arc<dyn Alarm>> {
    meet_all(ranks, LONG, id).into_iter().map(|met| met.unwrap().1).collect()
}

fn await_failure(alarm: &Arc<dyn Alarm>) -> (usize, String) {
    let start = Instant::now();
    while alarm.raised().is_none() && start.elapsed() < LONG {
        sleep(RETRY);
    }
    alarm.raised().expect("the alarm was not raised")
}

fn reporters(alarms: &[Arc<dyn Alarm>]) -> usize {
    alarms.iter().chain(alarms).rev().filter(|alarm| alarm.claim_report()).count()
}

#[track_caller]
fn assert_refused(met: Met, reason: &str) {
    let error = met.err().expect("it met").to_string();
    assert!(error.contains(reason), "{error}");
}

#[test]
fn every_rank_gets_the_bytes_or_the_error_of_the_first() {
    let mut spread = job(4);
    for rank in &mut spread {
        (rank.local_size, rank.first_host) = (2, Some("127.0.0.1".into()));
    }
    for ranks in [vec![Placement::alone()], job(3), spread] {
        meet_all(&ranks, LONG, id).into_iter().for_each(|met| assert_eq!(met.unwrap().0, b"id"));
    }
    for met in meet_all(&job(3), LONG, || Err(Error::Launch("no driver".into()))) {
        assert_refused(met, "no driver");
    }
    for met in meet_all(&job(2), LONG, || Ok(vec![0; frame::MAX_LEN])) {
        assert_refused(met, "too many");
    }
}

#[test]
fn one_host_listens_on_loopback_whatever_it_is_called() {
    let first = Placement { first_host: Some("head".into()), ..job(2).remove(0) };
    let listener = host::listen(&first).unwrap();
    assert!(listener.local_addr().unwrap().ip().is_loopback());
    assert_refused(meet(&first, LONG, id), "choose another MASTER_PORT");
}

#[test]
fn missing_ranks_are_named() {
    let (ranks, short) = (job(4), Duration::from_secs(1));
    for met in meet_all(&[ranks[0].clone(), ranks[2].clone()], short, id) {
        assert_refused(met, "rank(s) [1, 3] did not come");
    }
    assert_refused(meet(&ranks[1], RETRY, id), "rank 0 did not come");
    let lost = Placement { local_size: 2, ..ranks[1].clone() };
    assert_refused(meet(&lost, LONG, id), "MASTER_ADDR is not set");
}

#[test]
fn strangers_are_turned_away_and_hold_nobody_up() {
    let ranks = job(2);
    scope(|scope| {
        let first = scope.spawn(|| meet(&ranks[0], LONG, id));
        let stranger = Placement { job: "another".into(), ..ranks[1].clone() };
        assert_refused(meet(&stranger, LONG, id), "belongs to another job");
        let call = || TcpStream::connect((Ipv4Addr::LOCALHOST, ranks[0].port)).unwrap();
        let (_silent, mut noisy, start) = (call(), call(), Instant::now());
        noisy.write_all(&[0xff; 1000]).unwrap();
        assert_eq!(meet(&ranks[1], LONG, id).unwrap().0, b"id");
        assert!(first.join().unwrap().is_ok() && start.elapsed() < GREETING_LIMIT);
    });
}

#[test]
fn a_rank_that_comes_twice_fails_the_job() {
    let mut ranks = job(3);
    ranks[2].rank = 1;
    meet_all(&ranks, LONG, id).into_iter().for_each(|met| assert_refused(met, "to be rank 1 of 3"));
}

#[test]
fn an_endless_answer_is_not_read() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let second = Placement { port: listener.local_addr().unwrap().port(), ..job(2).remove(1) };
    scope(|scope| {
        let met = scope.spawn(|| meet(&second, LONG, id));
        let (mut caller, _) = listener.accept().unwrap();
        caller.write_all(&[0xff; 4]).unwrap();
        assert_refused(met.join().unwrap(), "announced 4294967295 bytes");
    });
}

#[test]
fn ranks_that_fail_at_once_agree_on_one_cause_and_one_reporter() {
    for (size, failing) in [(1, 0..1), (3, 0..1), (3, 2..3), (4, 1..4)] {
        let alarms = alarms(&job(size));
        scope(|scope| {
            for (rank, alarm) in failing.clone().zip(&alarms[failing.clone()]) {
                scope.spawn(move || alarm.raise(&format!("cause {rank}")));
            }
        });
        let (rank, cause) = await_failure(&alarms[0]);
        assert!(failing.contains(&rank) && cause == format!("cause {rank}"));
        alarms.iter().for_each(|alarm| assert_eq!(await_failure(alarm), (rank, cause.clone())));
        assert_eq!(reporters(&alarms), 1);
    }
}

#[test]
fn ranks_that_end_normally_raise_nothing() {
    let mut alarms = alarms(&job(4));
    drop((alarms.pop(), alarms.remove(0)));
    sleep(Duration::from_millis(200));
    assert!(alarms.iter().all(|alarm| alarm.raised().is_none()));
    alarms[0].raise("late");
    assert_eq!(await_failure(&alarms[1]), (1, "late".into()));
}

#[test]
fn a_rank_that_dies_is_named() {
    for dead in [0, 2] {
        let mut ranks = job(4);
        let doomed = ranks.remove(dead);
        let alarms = scope(|scope| {
            // Its connections close with no goodbye, as those of a killed process do.
            scope.spawn(|| match dead {
                0 => host::admit(&doomed, LONG)
                    .unwrap()
                    .iter()
                    .for_each(|guest| answer(guest, WELCOME, &[])),
                _ => drop(guest::join(&doomed, LONG).unwrap()),
            });
            alarms(&ranks)
        });
        for (rank, cause) in alarms.iter().map(await_failure) {
            assert!(rank == dead && cause.contains("killed"), "{rank}: {cause}");
        }
        assert_eq!(reporters(&alarms), 1);
    }
}
