//! The host's contexts, by their position in a ring.

use core::mem::ManuallyDrop;

use mlx5_core::heap::Wheel;
use mlx5_core::{Device, Platform, Result};

/// A place for each entry of a ring. What is still in one at the end is leaked, not dropped.
pub struct Contexts<P: Platform, T>(Wheel<ManuallyDrop<Option<T>>, P::Allocator>);

impl<P: Platform, T> Contexts<P, T> {
    pub fn new(device: &Device<P>, entries: u32) -> Result<Self> {
        Wheel::new(entries as usize, device.allocator()).map(Self)
    }

    /// The place is empty unless a batch was abandoned, and then its context is leaked with it.
    #[inline(always)]
    pub fn put(&mut self, position: u32, context: T) {
        *self.0.at(position as usize) = ManuallyDrop::new(Some(context));
    }

    #[inline(always)]
    pub fn at(&mut self, position: u32) -> &mut Option<T> {
        self.0.at(position as usize)
    }

    /// Takes the contexts from `first` to before `end`, and returns their count. The later blocks
    /// of a long request have none.
    #[inline(always)]
    pub fn take_each(&mut self, first: u32, end: u32, mut each: impl FnMut(T)) -> u32 {
        let (mut position, mut count) = (first, 0u32);
        while position != end {
            let places = self.0.run(position as usize, end.wrapping_sub(position) as usize);
            position = position.wrapping_add(places.len() as u32);
            for place in places {
                if let Some(context) = place.take() {
                    count = count.wrapping_add(1);
                    each(context);
                }
            }
        }
        count
    }

    /// Takes every context, from the one at `oldest` on.
    pub fn drain(&mut self, oldest: u32, each: &mut dyn FnMut(T)) {
        self.take_each(oldest, oldest.wrapping_add(self.0.positions() as u32), each);
    }
}
