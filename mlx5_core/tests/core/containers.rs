use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use mlx5_core::Bus;
use mlx5_core::dma::{DmaBuffer, Ring};
use mlx5_core::heap::{Boxed, Fifo, Map, Shared};
use mlx5_core::host::Global;
use mlx5_sim::{Profile, Sim};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_map_behaves_as_the_standard_one(steps in prop::collection::vec((0..48u64, any::<Option<u8>>()), 0..300)) {
        let (mut map, mut model) = (Map::new(Global), HashMap::new());
        for (page, value) in steps {
            let key = page << 12;
            match value {
                Some(value) => prop_assert_eq!(map.insert(key, value).unwrap(), model.insert(key, value)),
                None => prop_assert_eq!(map.remove(key), model.remove(&key)),
            }
            prop_assert_eq!(map.len(), model.len());
        }
        for key in (0..48).map(|page| page << 12) {
            prop_assert_eq!(map.get(key), model.get(&key));
        }
    }

    #[test]
    fn a_fifo_behaves_as_a_bounded_deque(steps in prop::collection::vec(any::<Option<u8>>(), 0..100)) {
        let (mut fifo, mut model) = (Fifo::new(4, Global).unwrap(), VecDeque::new());
        for step in steps {
            match step {
                Some(value) if model.len() == 4 => prop_assert_eq!(fifo.push(value), Err(value)),
                Some(value) => {
                    model.push_back(value);
                    prop_assert_eq!(fifo.push(value), Ok(()));
                }
                None => prop_assert_eq!(fifo.pop(), model.pop_front()),
            }
        }
    }

    #[test]
    fn values_move_between_fifos_in_order(steps in prop::collection::vec((any::<bool>(), 0..10usize), 0..60)) {
        let (mut small, mut large) = (Fifo::new(4, Global).unwrap(), Fifo::new(8, Global).unwrap());
        (0..7).for_each(|value| large.push(value).unwrap());
        let (mut small, mut large) = ((&mut small, VecDeque::new(), 4), (&mut large, (0..7).collect(), 8));
        for (back, most) in steps {
            let (from, to) = if back { (&mut small, &mut large) } else { (&mut large, &mut small) };
            let count = most.min(from.1.len()).min(to.2 - to.1.len());
            prop_assert_eq!(from.0.move_to(to.0, most), count);
            to.1.extend(from.1.drain(..count));
            for (fifo, model, _) in [from, to] {
                let run = Vec::from_iter(fifo.front_run().map(|value| *value));
                prop_assert!(model.make_contiguous().starts_with(&run));
                prop_assert_eq!((run.is_empty(), fifo.len()), (model.is_empty(), model.len()));
            }
        }
    }

    #[test]
    fn a_list_wraps_as_single_stores_do(position: usize, list in prop::collection::vec(1..u128::MAX, 0..12)) {
        let bus = Bus::new(Sim::new(Profile::Ib)).unwrap();
        let mut after = DmaBuffer::new(&bus, 256).unwrap();
        let mut ring = Ring::new(after.split_front(128).unwrap()).unwrap();
        ring.access().store_each(position, &list, |value| value.to_ne_bytes());

        let (mut expected, mut found) = ([[0; 16]; 8], [0; 128]);
        for (index, value) in list.iter().enumerate() {
            expected[(position / 16 + index) % 8] = value.to_ne_bytes();
        }
        ring.buffer().read(0, &mut found).unwrap();
        prop_assert_eq!(found, expected.as_flattened());
        after.read(0, &mut found).unwrap();
        prop_assert_eq!(found, [0; 128]);
    }

    #[test]
    fn a_ring_wraps_and_stays_inside_its_buffer(position: usize, bytes in prop::collection::vec(1..=255u8, 0..128)) {
        let bus = Bus::new(Sim::new(Profile::Ib)).unwrap();
        let mut after = DmaBuffer::new(&bus, 256).unwrap();
        let mut ring = Ring::new(after.split_front(128).unwrap()).unwrap();
        ring.access().copy_in(position, &bytes);

        let (mut expected, mut found) = ([0; 128], [0; 128]);
        for (index, byte) in bytes.iter().enumerate() {
            expected[position.wrapping_add(index) % 128] = *byte;
        }
        ring.buffer().read(0, &mut found).unwrap();
        prop_assert_eq!(found, expected);
        after.read(0, &mut found).unwrap();
        prop_assert_eq!(found, [0; 128]);
        prop_assert!(after.read(1, &mut found).is_err() && after.write(usize::MAX, &[1]).is_err());
    }
}

#[test]
fn boxes_drop_their_values_once() {
    let value = Rc::new(());
    let slice = Boxed::from_fn(3, Global, |_| value.clone()).unwrap();
    let first = Shared::new(value.clone(), Global).unwrap();
    let second = first.clone();
    assert_eq!(Rc::strong_count(&value), 5);

    drop(slice);
    drop(Shared::try_unwrap(first).err().unwrap());
    let unwrapped = Shared::try_unwrap(second).ok().unwrap();
    assert_eq!(Rc::strong_count(&value), 2);
    drop(unwrapped);
    assert_eq!(Rc::strong_count(&value), 1);
    assert!(Boxed::<[u64], _>::filled(usize::MAX / 4, Global).is_err());
}
