//! A table with one value for each position of a ring.

#![allow(unsafe_code)]

use super::Boxed;
use crate::host::Allocator;
use crate::{Error, Result};

/// A table whose positions wrap, so that every position has a value and none needs a check.
pub struct Wheel<T, A: Allocator> {
    values: Boxed<[T], A>,
    // INVARIANT: below the length of `values`.
    mask: usize,
}

impl<T, A: Allocator> Wheel<T, A> {
    /// At least `positions` default values.
    pub fn new(positions: usize, allocator: A) -> Result<Self>
    where
        T: Default,
    {
        let positions = positions.checked_next_power_of_two().ok_or(Error::OutOfMemory)?;
        Ok(Self { values: Boxed::filled(positions, allocator)?, mask: positions.wrapping_sub(1) })
    }

    /// The count of positions after which they wrap.
    #[inline(always)]
    pub fn positions(&self) -> usize {
        self.values.len()
    }

    /// The value at a position.
    #[inline(always)]
    pub fn at(&mut self, position: usize) -> &mut T {
        self.access().into_value(position)
    }

    /// Access to the table that the compiler can keep in registers through a loop.
    #[inline(always)]
    pub fn access(&mut self) -> WheelAccess<'_, T> {
        WheelAccess { values: &mut self.values, mask: self.mask }
    }

    /// Up to `most` values from `position` on, as far as they go before the positions wrap.
    #[inline(always)]
    pub fn run(&mut self, position: usize, most: usize) -> &mut [T] {
        let rest = self.values.get_mut(position & self.mask..).unwrap_or_default();
        let len = most.min(rest.len());
        rest.get_mut(..len).unwrap_or_default()
    }

    /// Every value, from position 0 on.
    pub fn all(&mut self) -> &mut [T] {
        &mut self.values
    }
}

/// A borrowed [`Wheel`].
pub struct WheelAccess<'a, T> {
    values: &'a mut [T],
    // INVARIANT: below the length of `values`.
    mask: usize,
}

impl<'a, T> WheelAccess<'a, T> {
    /// The value at a position.
    #[inline(always)]
    pub fn at(&mut self, position: usize) -> &mut T {
        WheelAccess { values: self.values, mask: self.mask }.into_value(position)
    }

    #[inline(always)]
    fn into_value(self, position: usize) -> &'a mut T {
        // SAFETY: by the invariant, the mask keeps the index within the values.
        unsafe { self.values.get_unchecked_mut(position & self.mask) }
    }
}
