use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::thread::{scope, sleep};
use std::time::Instant;

use super::*;
use crate::comm::backend::abort::AbortSignal;
use crate::comm::backend::call::{Call, Members};

const LONG: Duration = Duration::from_secs(30);

type Met = Result<Arc<ControlSockets>>;

/// The ranks of a job on this host, at a free port.
fn job(size: usize) -> Vec<RankEnv> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let job = rand::random::<u64>().to_string();
    let token = Some(new_token());
    let alike = RankEnv { size, local_size: size, port, job, token, ..RankEnv::alone() };
    (0..size).map(|rank| RankEnv { rank, local_rank: rank, ..alike.clone() }).collect()
}

fn meet_all(ranks: &[RankEnv], timeout: Duration) -> Vec<Met> {
    scope(|scope| {
        let start = |rank| scope.spawn(move || meet(rank, timeout));
        let threads: Vec<_> = ranks.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn abort_signals(ranks: &[RankEnv]) -> Vec<Arc<ControlSockets>> {
    meet_all(ranks, LONG).into_iter().map(|met| met.unwrap()).collect()
}

fn await_failure(abort_signal: &Arc<ControlSockets>) -> (usize, String) {
    let start = Instant::now();
    while abort_signal.raised().is_none() && start.elapsed() < LONG {
        sleep(RETRY);
    }
    abort_signal.raised().expect("the abort signal was not raised")
}

fn reporters(abort_signals: &[Arc<ControlSockets>]) -> usize {
    abort_signals
        .iter()
        .chain(abort_signals)
        .rev()
        .filter(|abort_signal| abort_signal.claim_report())
        .count()
}

#[track_caller]
fn assert_refused(met: Met, reason: &str) {
    let error = met.err().expect("it met").to_string();
    assert!(error.contains(reason), "{error}");
}

/// What each rank gets from its calls, each of which is the ranks of a group and a description.
fn gather(ranks: &[RankEnv], calls: &[&[(&[usize], &str)]]) -> Vec<Result<Vec<Vec<Vec<u8>>>>> {
    let run = |rank: usize, sockets: &ControlSockets| {
        let make = |(ranks, description): &(&[usize], &str)| {
            let me = ranks.iter().position(|member| *member == rank).unwrap();
            let members = Members { ranks: (*ranks).into(), me };
            let call = Call::new(&members, description.to_string(), 0);
            sockets.all_gather(&call, &[rank as u8 % 2], LONG)
        };
        calls[rank].iter().map(make).collect()
    };
    let all = abort_signals(ranks);
    scope(|scope| {
        let threads = Vec::from_iter(
            all.iter().zip(0..).map(|(own, rank)| scope.spawn(move || run(rank, own))),
        );
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn groups_gather_in_their_own_order_with_or_without_rank_0() {
    let mut spread = job(3);
    for rank in &mut spread {
        (rank.local_size, rank.first_host) = (2, Some("127.0.0.1".into()));
    }
    let (pair, all) = ((&[2, 1][..], "a"), (&[0, 1, 2][..], "b"));
    let (of_pair, of_all) = (vec![vec![0], vec![1]], vec![vec![0], vec![1], vec![0]]);
    for ranks in [job(3), spread] {
        let got = gather(&ranks, &[&[all], &[pair, all], &[pair, all]]);
        let got = got.into_iter().collect::<Result<Vec<_>>>().unwrap();
        assert_eq!(got[0], std::slice::from_ref(&of_all));
        assert!(got[1..].iter().all(|got| *got == [of_pair.clone(), of_all.clone()]));
    }
}

#[test]
fn ranks_that_wait_for_each_other_in_different_calls_or_groups_are_told() {
    for group in [&[1, 2][..], &[0, 1, 2]] {
        for outcome in &gather(&job(3), &[&[], &[(&[1, 2], "this")], &[(group, "that")]])[1..] {
            let error = outcome.as_ref().unwrap_err().to_string();
            assert!(
                error.contains("rank 1 is at this") && error.contains("rank 2 is at that"),
                "{error}"
            );
        }
    }
}

#[test]
fn one_host_listens_on_loopback_whatever_it_is_called() {
    let first = RankEnv { first_host: Some("head".into()), ..job(2).remove(0) };
    let listener = server::listen(&first).unwrap();
    assert!(listener.local_addr().unwrap().ip().is_loopback());
    assert_refused(meet(&first, LONG), "choose another MASTER_PORT");
}

#[test]
fn missing_ranks_are_named() {
    let (ranks, short) = (job(4), Duration::from_secs(1));
    for met in meet_all(&[ranks[0].clone(), ranks[2].clone()], short) {
        assert_refused(met, "rank(s) [1, 3] did not come");
    }
    assert_refused(meet(&ranks[1], RETRY), "rank 0 did not come");
    let lost = RankEnv { local_size: 2, ..ranks[1].clone() };
    assert_refused(meet(&lost, LONG), "MASTER_ADDR is not set");
}

#[test]
fn strangers_are_turned_away_and_hold_nobody_up() {
    let ranks = job(2);
    scope(|scope| {
        let first = scope.spawn(|| meet(&ranks[0], LONG));
        let stranger = RankEnv { job: "another".into(), ..ranks[1].clone() };
        assert_refused(meet(&stranger, LONG), "belongs to another job");
        let guesser = RankEnv { token: Some("a guess".into()), ..ranks[1].clone() };
        assert_refused(meet(&guesser, LONG), "different secrets");
        let call = || TcpStream::connect((Ipv4Addr::LOCALHOST, ranks[0].port)).unwrap();
        let (_silent, mut noisy, start) = (call(), call(), Instant::now());
        noisy.write_all(&[0xff; 1000]).unwrap();
        let _second = meet(&ranks[1], LONG).unwrap();
        assert!(first.join().unwrap().is_ok() && start.elapsed() < GREETING_LIMIT);
    });
}

#[test]
fn a_rank_that_comes_twice_fails_the_job() {
    let mut ranks = job(3);
    ranks[2].rank = 1;
    meet_all(&ranks, LONG).into_iter().for_each(|met| assert_refused(met, "to be rank 1 of 3"));
}

#[test]
fn an_endless_answer_is_not_read() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let second = RankEnv { port: listener.local_addr().unwrap().port(), ..job(2).remove(1) };
    scope(|scope| {
        let met = scope.spawn(|| meet(&second, LONG));
        let (mut caller, _) = listener.accept().unwrap();
        caller.write_all(&[0xff; 4]).unwrap();
        assert_refused(met.join().unwrap(), "announced 4294967295 bytes");
    });
}

#[test]
fn ranks_that_fail_at_once_agree_on_one_cause_and_one_reporter() {
    for (size, failing) in [(1, 0..1), (3, 0..1), (3, 2..3), (4, 1..4)] {
        let abort_signals = abort_signals(&job(size));
        scope(|scope| {
            for (rank, abort_signal) in failing.clone().zip(&abort_signals[failing.clone()]) {
                scope.spawn(move || abort_signal.raise(&format!("cause {rank}")));
            }
        });
        let (rank, cause) = await_failure(&abort_signals[0]);
        assert!(failing.contains(&rank) && cause == format!("cause {rank}"));
        abort_signals.iter().for_each(|abort_signal| {
            assert_eq!(await_failure(abort_signal), (rank, cause.clone()))
        });
        assert_eq!(reporters(&abort_signals), 1);
    }
}

#[test]
fn ranks_that_end_normally_raise_nothing() {
    let mut abort_signals = abort_signals(&job(4));
    drop((abort_signals.pop(), abort_signals.remove(0)));
    sleep(Duration::from_millis(200));
    assert!(abort_signals.iter().all(|abort_signal| abort_signal.raised().is_none()));
    abort_signals[0].raise("late");
    assert_eq!(await_failure(&abort_signals[1]), (1, "late".into()));
}

#[test]
fn a_rank_that_dies_is_named() {
    for dead in [0, 2] {
        let mut ranks = job(4);
        let doomed = ranks.remove(dead);
        let abort_signals = scope(|scope| {
            // Its connections close with no goodbye, as those of a killed process do.
            scope.spawn(|| match dead {
                0 => drop(server::admit(&doomed, LONG).unwrap()),
                _ => drop(client::join(&doomed, LONG).unwrap()),
            });
            abort_signals(&ranks)
        });
        for (rank, cause) in abort_signals.iter().map(await_failure) {
            assert!(rank == dead && cause.contains("killed"), "{rank}: {cause}");
        }
        assert_eq!(reporters(&abort_signals), 1);
    }
}

#[test]
fn a_false_rank_0_is_not_joined_and_cannot_replay_the_greeting() {
    let ranks = job(2);
    let listener = server::listen(&ranks[0]).unwrap();
    let mut greeting = [0; size_of::<Greeting>()];
    scope(|scope| {
        let met = scope.spawn(|| meet(&ranks[1], LONG));
        let (mut caller, _) = listener.accept().unwrap();
        answer(&caller, CHALLENGE, &Challenge::default());
        caller.read_exact(&mut greeting).unwrap();
        answer(&caller, WELCOME, &greeting[greeting.len() - size_of::<Proof>()..]);
        assert_refused(met.join().unwrap(), "different secrets");
    });
    drop(listener);
    scope(|scope| {
        let first = scope.spawn(|| meet(&ranks[0], LONG));
        let mut replay = loop {
            match TcpStream::connect((Ipv4Addr::LOCALHOST, ranks[0].port)) {
                Ok(stream) => break stream,
                Err(_) => sleep(RETRY),
            }
        };
        assert_eq!(frame::read(&replay).unwrap()[0], CHALLENGE);
        replay.write_all(&greeting).unwrap();
        assert_eq!(frame::read(&replay).unwrap()[0], REFUSAL);
        assert!(meet(&ranks[1], LONG).is_ok() && first.join().unwrap().is_ok());
    });
}

#[test]
fn the_secret_is_made_once_and_kept_from_other_users() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("hidden/token");
    let tokens = scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| secret::token_in(&path).unwrap()))
            .map(|one| one.join().unwrap())
    });
    assert!(tokens[0].len() > 32 && tokens.iter().all(|token| *token == tokens[0]));
    assert_ne!(tokens[0], secret::token_in(&home.path().join("another")).unwrap());
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    assert!(secret::token_in(&path).unwrap_err().to_string().contains("mode 600"));
}
