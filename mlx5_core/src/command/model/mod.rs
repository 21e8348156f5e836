//! The command queue under loom: `cargo test -p mlx5_core --lib --features loom`.
//!
//! The driver's own code runs on a [host](host::Model) whose waits never time out. So a wake-up that
//! is lost is a deadlock here, and not a pause of 100 ms. Loom orders the threads' steps and models
//! the queue's atomics; it does not see the order of DMA within a step.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::arithmetic_side_effects)]

extern crate std;

mod host;

use core::task::Poll;

use host::Model;
pub use host::Signal;
use loom::thread::{self, JoinHandle};
use mlx5_ifc::Opcode;

use super::CommandQueue;
use crate::{Bus, Config, Error, Result, Symptom};

type Queue = CommandQueue<Model>;

/// Runs `test` in every order with up to two preemptions, or `LOOM_MAX_PREEMPTIONS`. The queue has 2
/// to the `log_slots` slots, of which one is for pages.
fn explore(log_slots: u32, test: fn(&Queue)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        let queue = Queue::start(&Bus::new(Model::new(log_slots)).unwrap(), &Config::default());
        test(&queue.unwrap());
    });
}

fn spawn<T: 'static>(queue: &Queue, work: impl FnOnce(&Queue) -> T + 'static) -> JoinHandle<T> {
    let queue = queue.clone();
    thread::spawn(move || work(&queue))
}

/// A card that completes `count` commands, and whose interrupt handler runs after each.
fn spawn_card(queue: &Queue, count: usize) -> JoinHandle<()> {
    spawn(queue, move |queue| {
        for _ in 0..count {
            queue.bus().platform().complete_next();
            queue.notify();
        }
    })
}

/// A command whose last byte the card gives back.
fn command(opcode: Opcode, mark: u8) -> [u8; 16] {
    let mut input = [0; 16];
    input[..2].copy_from_slice(&opcode.0.to_be_bytes());
    input[15] = mark;
    input
}

fn run(queue: &Queue, opcode: Opcode, mark: u8) -> Result<()> {
    let mut output = [0; 16];
    queue.run(&command(opcode, mark), &mut output, &mut || ())?;
    assert_eq!(output[15], mark, "another command's reply");
    Ok(())
}

/// Runs a NOP here and `opcode` in another thread.
fn run_two(queue: &Queue, opcode: Opcode) {
    let card = spawn_card(queue, 2);
    let other = spawn(queue, move |queue| run(queue, opcode, 1));
    assert_eq!((run(queue, Opcode::NOP, 2), other.join().unwrap()), (Ok(()), Ok(())));
    card.join().unwrap();
    assert_eq!(queue.check_idle(), Ok(()));
}

#[test]
fn two_commands_share_one_slot() {
    explore(1, |queue| run_two(queue, Opcode::NOP));
}

#[test]
fn two_commands_get_different_slots() {
    explore(2, |queue| run_two(queue, Opcode::NOP));
}

#[test]
fn pages_have_a_slot_of_their_own() {
    explore(1, |queue| run_two(queue, Opcode::MANAGE_PAGES));
}

#[test]
fn pages_that_wait_for_their_slot_take_no_other() {
    explore(1, |queue| {
        drop(queue.submit(&command(Opcode::MANAGE_PAGES, 9), 16).unwrap());
        let card = spawn_card(queue, 2);
        assert_eq!(run(queue, Opcode::MANAGE_PAGES, 1), Ok(()));
        card.join().unwrap();
        assert_eq!(queue.check_idle(), Ok(()));
    });
}

#[test]
fn two_threads_recover_an_abandoned_slot_once() {
    explore(1, |queue| {
        drop(queue.submit(&command(Opcode::NOP, 9), 16).unwrap());
        let card = spawn_card(queue, 2);
        let other = spawn(queue, Queue::recover_abandoned);
        assert_eq!(run(queue, Opcode::NOP, 1), Ok(()));
        [card, other].into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(queue.check_idle(), Ok(()));
    });
}

#[test]
fn a_waiter_gets_a_slot_that_is_dropped_around_its_completion() {
    explore(1, |queue| {
        let pending = queue.submit(&command(Opcode::NOP, 9), 16).unwrap();
        let card = spawn_card(queue, 2);
        let waiter = spawn(queue, |queue| run(queue, Opcode::NOP, 1));
        drop(pending);
        assert_eq!(waiter.join().unwrap(), Ok(()));
        card.join().unwrap();
    });
}

#[test]
fn a_reply_that_races_its_timeout_reaches_no_other_command() {
    explore(1, |queue| {
        let mut pending = queue.submit(&command(Opcode::NOP, 9), 16).unwrap();
        queue.bus().platform().pass(queue.0.timeout);
        let card = spawn_card(queue, 2);
        let waiter = spawn(queue, |queue| run(queue, Opcode::NOP, 1));
        let mut output = [0; 16];
        let outcome = (pending.poll(&mut output), output[15]);
        let timeout = Err(Error::Timeout(Opcode::NOP));
        assert!([(Poll::Ready(Ok(())), 9), (Poll::Ready(timeout), 0)].contains(&outcome));
        assert_eq!(waiter.join().unwrap(), Ok(()));
        card.join().unwrap();
    });
}

#[test]
fn a_failure_ends_the_command_in_the_slot_and_the_one_that_waits_for_it() {
    const FAILURE: Error = Error::Failed(Symptom::GivenUp);
    explore(1, |queue| {
        let waiters = [1, 2].map(|mark| spawn(queue, move |queue| run(queue, Opcode::NOP, mark)));
        queue.fail(FAILURE);
        queue.mark_stopped();
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [Err(FAILURE); 2]);
    });
}
