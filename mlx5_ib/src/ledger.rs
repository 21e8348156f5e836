//! What a send or receive queue keeps for each request: the caller's id, and any buffers.
//!
//! A lone buffer has a place at its request's position, so holding it is one store. Lists wait in
//! a queue of their own.

use core::{iter, mem, ptr};

use mlx5_core::Result;
use mlx5_core::heap::{Fifo, Wheel, WheelAccess};
use mlx5_core::host::Allocator;
use mlx5_core::queue::rarely;

/// The id and the buffers of each position of a ring.
///
/// Each method's `ended` is the ring's first position whose request has not ended, and `next` is the
/// position after its newest request.
// What every request needs comes last, next to the fields of its queue.
#[repr(C)]
pub(crate) struct Ledger<B, A: Allocator> {
    /// The buffers of requests that have several, each with its request's position.
    lists: Fifo<(u32, B), A>,
    lone: Wheel<Option<B>, A>,
    /// It may have lists, or the last batch had positions waiting.
    is_untidy: bool,
    /// The first position that may have a buffer, which is not past `ended`. `None` until a
    /// buffer is posted, so that it need not follow a queue of raw requests.
    oldest: Option<u32>,
    ids: Wheel<u64, A>,
}

impl<B, A: Allocator + Clone> Ledger<B, A> {
    /// For a ring of `positions`, whose requests have up to `width` buffers for each that they take.
    pub fn new(positions: u32, width: u8, allocator: A) -> Result<Self> {
        let listed = if width > 1 { positions.saturating_mul(width.into()) } else { 0 };
        Ok(Self {
            ids: Wheel::new(positions as usize, allocator.clone())?,
            lone: Wheel::new(positions as usize, allocator.clone())?,
            is_untidy: false,
            oldest: None,
            lists: Fifo::new(listed as usize, allocator)?,
        })
    }

    /// The id of the request at `position`.
    #[inline(always)]
    pub fn id(&mut self, position: u32) -> u64 {
        *self.ids.at(position as usize)
    }

    /// The count of positions before `ended` that wait for their buffers to be taken, unless it is
    /// still 0 as the last time. A batch leaves them alone, so that its posts need no check of their own.
    #[inline(always)]
    pub fn waiting(&mut self, ended: u32, next: u32) -> Option<u32> {
        ((self.oldest? != ended) | self.is_untidy).then(|| self.tidy(ended, next))
    }

    #[cold]
    #[inline(never)]
    fn tidy(&mut self, ended: u32, next: u32) -> u32 {
        // The lists of a batch that was forgotten leak with it.
        let was_never_posted = |listed: &(u32, B)| listed.0.wrapping_sub(next) as i32 >= 0;
        iter::from_fn(|| self.lists.pop_back_if(was_never_posted)).for_each(mem::forget);

        let Some(oldest) = &mut self.oldest else { return 0 };
        let listed = self.lists.front().map(|&(position, _)| position);
        while *oldest != ended
            && Some(*oldest) != listed
            && self.lone.at(*oldest as usize).is_none()
        {
            *oldest = oldest.wrapping_add(1);
        }
        self.is_untidy = *oldest != ended || !self.lists.is_empty();
        ended.wrapping_sub(*oldest)
    }

    /// The places for the ids and the buffers of one batch's requests.
    #[inline(always)]
    pub fn open(&mut self, ended: u32) -> (&mut Wheel<u64, A>, Holder<'_, B, A>) {
        let Self { ids, lone, oldest, lists, is_untidy } = self;
        (ids, Holder { lone: lone.access(), lists, is_untidy, has_buffers: false, oldest, ended })
    }

    /// Takes the oldest buffer whose request has ended.
    #[inline(always)]
    pub fn take(&mut self, ended: u32) -> Option<B> {
        let oldest = self.oldest.as_mut()?;
        while *oldest != ended {
            let position = *oldest;
            if let Some(buffer) = self.lone.at(position as usize).take() {
                *oldest = position.wrapping_add(1);
                return Some(buffer);
            }
            rarely();
            if let Some((_, buffer)) = self.lists.pop_if(|listed| listed.0 == position) {
                return Some(buffer);
            }
            *oldest = position.wrapping_add(1);
        }
        None
    }

    /// Ends every request of a ring that is reset: `next` becomes position 0.
    pub fn restart(&mut self, next: u32) {
        let Some(oldest) = &mut self.oldest else { return };
        *oldest = oldest.wrapping_sub(next);
        // This is `rotate_left` without its stack buffer.
        let places = self.lone.all();
        let split = next as usize & places.len().wrapping_sub(1);
        if let Some((newer, older)) = places.split_at_mut_checked(split) {
            newer.reverse();
            older.reverse();
            places.reverse();
        }
        self.lists.values_mut().for_each(|(position, _)| *position = position.wrapping_sub(next));
    }
}

/// Adds buffers to a [`Ledger`], with what it needs for that in registers.
pub(crate) struct Holder<'a, B, A: Allocator> {
    lone: WheelAccess<'a, Option<B>>,
    lists: &'a mut Fifo<(u32, B), A>,
    is_untidy: &'a mut bool,
    has_buffers: bool,
    oldest: &'a mut Option<u32>,
    ended: u32,
}

impl<B, A: Allocator> Holder<'_, B, A> {
    /// Keeps the buffers of the request at `position`.
    #[inline(always)]
    pub fn hold<L: AsRef<[B]> + IntoIterator<Item = B>>(&mut self, position: u32, buffers: L) {
        if !mem::replace(&mut self.has_buffers, true) {
            self.oldest.get_or_insert(self.ended);
        }
        let list = buffers.as_ref();
        let is_lone = list.len() == 1;
        let is_array = ptr::addr_eq(list, &buffers) && size_of_val(list) == size_of::<L>();
        let mut rest = buffers.into_iter();
        // The place is empty unless a batch was forgotten, and then its buffer leaks with it.
        let lone = if is_lone { rest.next() } else { None };
        mem::forget(mem::replace(self.lone.at(position as usize), lone));
        for buffer in &mut rest {
            *self.is_untidy = true;
            mem::forget(self.lists.push((position, buffer)));
        }
        // Nothing is left of an array, yet dropping its iterator would cost a call.
        if is_array {
            mem::forget(rest);
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::collections::VecDeque;
    use std::vec;
    use std::vec::Vec;

    use mlx5_core::host::Global;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const POSITIONS: u32 = 8;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        /// `raw` requests come first, so that the positions start anywhere.
        #[test]
        #[allow(clippy::arithmetic_side_effects)]
        fn buffers_come_back_in_order_once_their_requests_have_ended(
            width in 1..=4u8,
            raw in (0..4u32, 0..40u32).prop_map(|(laps, near)| (laps << 30).wrapping_sub(near)),
            steps in prop::collection::vec((0..40u8, 0..9usize), 300),
        ) {
            let mut ledger = Ledger::new(POSITIONS, width, Global)?;
            let (mut ended, mut count, mut waiting) = (raw, 0, 0);
            // Each buffer with its request's position, counted from `ended`.
            let (mut model, mut serial) = (VecDeque::<(u32, i64)>::new(), 0);
            for (step, buffers) in steps {
                let next = ended.wrapping_add(count);
                let mut end = |done: u32| model.iter_mut().for_each(|it| it.1 -= i64::from(done));
                match step {
                    0..15 => {
                        waiting = ledger.waiting(ended, next).unwrap_or(waiting);
                        prop_assert_eq!(i64::from(waiting), model.front().map_or(0, |it| -it.1).max(0));
                        let buffers = if width == 1 { buffers.min(1) } else { buffers };
                        let size = buffers.div_ceil(width.into()).max(1) as u32;
                        if waiting + count + size > POSITIONS {
                            continue;
                        }
                        if step < 3 {
                            // A batch that is forgotten, whose position the next one has again.
                            ledger.open(ended).1.hold(next, vec![u32::MAX; step.min(width).into()]);
                            prop_assert_eq!(ledger.waiting(ended, next).unwrap_or(waiting), waiting);
                        }
                        let list = (serial..).take(buffers);
                        if buffers > 0 || step < 8 {
                            ledger.open(ended).1.hold(next, Vec::from_iter(list.clone()));
                        }
                        model.extend(list.map(|buffer| (buffer, count.into())));
                        (count, serial) = (count + size, serial + buffers as u32);
                    }
                    15..20 => {
                        let done = count.min(buffers as u32);
                        end(done);
                        (ended, count) = (ended.wrapping_add(done), count - done);
                    }
                    20 => {
                        ledger.restart(next);
                        end(count);
                        (ended, count) = (0, 0);
                    }
                    _ => {
                        let expected = model.front().filter(|it| it.1 < 0).map(|it| it.0);
                        prop_assert_eq!(ledger.take(ended), expected);
                        model.retain(|it| Some(it.0) != expected);
                    }
                }
            }
        }
    }
}
