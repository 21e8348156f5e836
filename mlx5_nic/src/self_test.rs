//! A verified RDMA transfer between two reliable QPs of one card.

use core::fmt;
use core::net::Ipv6Addr;
use core::time::Duration;

use mlx5_core::heap::Boxed;
use mlx5_core::host::HostBox;
use mlx5_core::platform::pause;
use mlx5_core::{Device, Error, Platform, Result};
use mlx5_en::qos::Qos;
use mlx5_ib::*;

use crate::Function;

/// The length of the message: 64 packets.
const BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// A self-test that passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passed {
    /// The traffic class that the card has in both QPs' paths.
    pub traffic_class: u8,
    /// The priority that the port gives such packets.
    pub priority: u8,
}

impl fmt::Display for Passed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { traffic_class, priority } = *self;
        write!(f, "passed: {BYTES} bytes written, read and sent over RC; ")?;
        write!(f, "traffic class {traffic_class}, DSCP {}, priority {priority}", traffic_class >> 2)
    }
}

/// Why a self-test failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelfTestError {
    /// A call failed.
    Driver(Error),
    /// A request did.
    Request(Failure),
    /// The 8 bytes at this offset came back changed.
    Corrupt(usize),
}

impl From<Error> for SelfTestError {
    fn from(error: Error) -> Self {
        Self::Driver(error)
    }
}

impl fmt::Display for SelfTestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(error) => write!(f, "failed: {error}"),
            Self::Request(failure) => write!(f, "failed: {failure}"),
            Self::Corrupt(offset) => write!(f, "failed: the data is wrong at offset {offset}"),
        }
    }
}

impl<P: Platform> Function<P> {
    /// Writes a message to a peer QP on this card over RoCE v2, reads it back, sends what was read,
    /// and compares what arrives. The port must be on, and the RDMA side unclaimed. May sleep.
    pub fn self_test(&self, traffic_class: u8) -> Result<Passed, SelfTestError> {
        self.claim_rdma()?;
        let device = self.device();
        let outcome = Verbs::open(&device).map_err(Into::into).and_then(|verbs| {
            let tested = run(&verbs, traffic_class);
            // `maintain` ends what the test has dropped.
            let ended = device.maintain().and(verbs.close());
            tested.and_then(|passed| Ok(ended.map(|()| passed)?))
        });
        self.release_rdma();
        outcome
    }
}

/// Users come before what they use, since the fields are dropped in this order.
struct Rig<P: Platform> {
    requester: HostBox<P, Qp<P>>,
    responder: HostBox<P, Qp<P>>,
    cq: HostBox<P, CompletionQueue<P>>,
    _eq: HostBox<P, Eq<P>>,
    pd: Pd<P>,
}

#[inline(never)]
fn run<P: Platform>(verbs: &Verbs<P>, traffic_class: u8) -> Result<Passed, SelfTestError> {
    let mut rig = Rig::create(verbs)?;
    rig.connect(traffic_class)?;
    rig.transfer()?;
    check_path(&rig.requester, traffic_class)?;
    check_path(&rig.responder, traffic_class)?;
    Ok(Passed { traffic_class, priority: priority(verbs.device(), traffic_class)? })
}

#[inline(never)]
fn priority<P: Platform>(device: &Device<P>, traffic_class: u8) -> Result<u8> {
    Ok(Qos::new(device).classifier()?.priority(Some(traffic_class >> 2), 0))
}

#[inline(never)]
fn check_path<P: Platform>(qp: &Qp<P>, traffic_class: u8) -> Result<()> {
    match qp.query()?.primary_address_path().dscp() {
        dscp if dscp == traffic_class >> 2 => Ok(()),
        dscp => Err(Error::Unusable { what: "DSCP in the QP's path", value: dscp.into() }),
    }
}

/// The offset and the bytes of each word of the message. No two are alike, and none is zero.
fn message() -> impl Iterator<Item = (usize, [u8; 8])> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    (0..BYTES / 8).map(|word| (word << 3, (!(word as u64)).wrapping_mul(ODD).to_le_bytes()))
}

impl<P: Platform> Rig<P> {
    #[inline(never)]
    fn create(verbs: &Verbs<P>) -> Result<Self> {
        let (device, pd) = (verbs.device(), Pd::allocate(verbs.device())?);
        let eq = Boxed::new(Eq::create(device, 1, 0)?, device.allocator())?;
        let cq = Self::cq(&eq, device.allocator())?;
        let (requester, responder) = (Self::qp(verbs, &pd, &cq)?, Self::qp(verbs, &pd, &cq)?);
        Ok(Self { requester, responder, cq, _eq: eq, pd })
    }

    #[inline(never)]
    fn cq(eq: &Eq<P>, allocator: P::Allocator) -> Result<HostBox<P, CompletionQueue<P>>> {
        Boxed::new(CompletionQueue::create(eq, &CqConfig::new(63))?, allocator)
    }

    #[inline(never)]
    fn qp(verbs: &Verbs<P>, pd: &Pd<P>, cq: &CompletionQueue<P>) -> Result<HostBox<P, Qp<P>>> {
        let sizes = QpSizes { sends: 4, receives: 4, ..QpSizes::default() };
        let qp = Qp::create(verbs, &QpConfig { sizes, ..QpConfig::new(QpKind::Reliable, pd, cq) })?;
        Boxed::new(qp, verbs.device().allocator())
    }

    #[inline(never)]
    fn connect(&mut self, traffic_class: u8) -> Result<()> {
        let verbs = self.requester.verbs();
        let mac = verbs.device().permanent_mac()?;
        let link_local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(mac.to_bits()));
        let source = verbs.add_gid(GidEntry::roce_v2(link_local.into(), mac))?;
        let route = GlobalRoute { traffic_class, ..GlobalRoute::new(source, source.entry.gid) };
        let mut connection = Connection::new(Address::roce(mac, route), self.responder.number());
        self.requester.connect(&connection)?;
        connection.peer_qp = self.requester.number();
        connection.access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        self.responder.connect(&connection)
    }

    #[inline(never)]
    fn buffer(&self, access: Access) -> Result<Buffer<P>> {
        Ok(MemoryRegion::allocate(&self.pd, BYTES, Access::LOCAL_WRITE | access)?.1)
    }

    /// Each step starts from the bytes that the one before has moved, so the last shows them all.
    #[inline(never)]
    fn transfer(&mut self) -> Result<(), SelfTestError> {
        let target = self.buffer(Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        let mut source = self.buffer(Access::NONE)?;
        message().try_for_each(|(offset, word)| source.write(offset, &word))?;
        self.request(Operation::Write(target.remote()), source, 1)?;
        let fetched =
            self.request(Operation::Read(target.remote()), self.buffer(Access::NONE)?, 1)?;
        self.await_message()?;
        self.request(Operation::Send, fetched, 2)?;
        self.verify()
    }

    #[inline(never)]
    fn await_message(&mut self) -> Result<()> {
        let inbox = self.buffer(Access::NONE)?;
        Ok(self.responder.receives().ok_or(UNFINISHED)?.batch().post(0, [inbox])?)
    }

    #[inline(never)]
    fn verify(&mut self) -> Result<(), SelfTestError> {
        let inbox =
            self.responder.receives().and_then(ReceiveQueue::take_buffer).ok_or(UNFINISHED)?;
        message().try_for_each(|(offset, word)| {
            let mut arrived = [0; 8];
            inbox.read(offset, &mut arrived)?;
            if arrived == word { Ok(()) } else { Err(SelfTestError::Corrupt(offset)) }
        })
    }

    /// Posts one request, waits for this many `completions`, and gives its buffer back.
    #[inline(never)]
    fn request(
        &mut self,
        operation: Operation<'_>,
        buffer: Buffer<P>,
        mut completions: u32,
    ) -> Result<Buffer<P>, SelfTestError> {
        let Self { requester, responder, cq, pd, .. } = self;
        let posted = requester.sends().batch().post(0, operation, SendFlags::SIGNALED, [buffer]);
        posted.map_err(Error::from)?;
        let device = pd.object().device();
        let deadline = device.platform().now().saturating_add(PATIENCE);
        loop {
            let mut failed = None;
            let polled = cq.poll(completions, |completion| {
                requester.complete(completion).or_else(|| responder.complete(completion));
                if let Outcome::Failed(failure) = completion.outcome() {
                    failed.get_or_insert(failure);
                }
            });
            failed.map_or(Ok(()), |failure| Err(SelfTestError::Request(failure)))?;
            completions = completions.saturating_sub(polled);
            if completions == 0 || device.platform().now() > deadline {
                return Ok(requester.sends().take_buffer().ok_or(UNFINISHED)?);
            }
            device.check_health()?;
            pause(device.platform(), Duration::from_millis(1));
        }
    }
}

const UNFINISHED: Error = Error::Stalled("running an RDMA request");
