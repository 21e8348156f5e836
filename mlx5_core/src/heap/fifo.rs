//! A queue whose room is set when it is made.

use core::{iter, mem};

use super::Wheel;
use crate::Result;
use crate::host::Allocator;

/// A first-in, first-out queue that never allocates after [`new`](Self::new).
pub struct Fifo<T, A: Allocator> {
    slots: Wheel<Option<T>, A>,
    pushed: usize,
    popped: usize,
}

impl<T, A: Allocator> Fifo<T, A> {
    /// A queue with room for at least `capacity` values.
    pub fn new(capacity: usize, allocator: A) -> Result<Self> {
        Ok(Self { slots: Wheel::new(capacity, allocator)?, pushed: 0, popped: 0 })
    }

    /// The count of values.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.pushed.wrapping_sub(self.popped)
    }

    /// Whether there is no value.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many more values there is room for.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.slots.positions().wrapping_sub(self.len())
    }

    /// The oldest value.
    #[inline(always)]
    pub fn front(&mut self) -> Option<&T> {
        self.slots.at(self.popped).as_ref()
    }

    /// The oldest values, as many as lie side by side: at least one, unless there is none.
    #[inline(always)]
    pub fn front_run(&mut self) -> impl Iterator<Item = &mut T> {
        let len = self.len();
        self.slots.run(self.popped, len).iter_mut().map_while(Option::as_mut)
    }

    /// Every value, in no order.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.all().iter_mut().flatten()
    }

    /// Moves up to `most` of the oldest values to the end of `other`, and returns their count.
    #[inline]
    pub fn move_to(&mut self, other: &mut Self, most: usize) -> usize {
        let count = most.min(self.len()).min(other.room());
        let mut left = count;
        while left > 0 {
            let values = self.slots.run(self.popped, left);
            let slots = other.slots.run(other.pushed, values.len());
            let moved = slots.len();
            iter::zip(values, slots).for_each(|(value, slot)| mem::swap(value, slot));
            self.popped = self.popped.wrapping_add(moved);
            other.pushed = other.pushed.wrapping_add(moved);
            left = left.saturating_sub(moved);
        }
        count
    }

    /// Takes the oldest value if `wanted` says so.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let popped = self.popped;
        let value = self.slots.at(popped).take_if(|value| wanted(value))?;
        self.popped = popped.wrapping_add(1);
        Some(value)
    }

    /// Takes the newest value if `wanted` says so.
    pub fn pop_back_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let newest = self.pushed.wrapping_sub(1);
        let value = self.slots.at(newest).take_if(|value| wanted(value))?;
        self.pushed = newest;
        Some(value)
    }

    /// Adds a value, or gives it back if there is no room.
    #[inline(always)]
    pub fn push(&mut self, value: T) -> Result<(), T> {
        let pushed = self.pushed;
        let slot @ None = self.slots.at(pushed) else { return Err(value) };
        *slot = Some(value);
        self.pushed = pushed.wrapping_add(1);
        Ok(())
    }

    /// Takes the oldest value.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }
}
