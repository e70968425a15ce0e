//! One virtual CPU: running it, and its saved state.

use std::ops::Range;

use calve_snapshot::Section;
use kvm_bindings::{
    CpuId, KVM_EXIT_INTERNAL_ERROR, KVM_INTERNAL_ERROR_EMULATION, KVM_MAX_CPUID_ENTRIES, Xsave,
    kvm_cpuid_entry2, kvm_debug_exit_arch, kvm_debugregs, kvm_lapic_state, kvm_mp_state,
    kvm_pre_fault_memory, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuExit as KvmExit, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use super::cpuid::{allows_nesting, is_amd};
use super::ioctls::PRE_FAULT_MEMORY;
use super::msr::{self, Msr};
use crate::error::{During, Error, Result};
use crate::raw::Raw;
use crate::{Space, VcpuExit};

/// The words of the XSAVE area that every host has.
const XSAVE_BASE_WORDS: usize = size_of::<kvm_xsave>() / 4;
/// KVM lists under 256, and a config can add 1,024. A restore may take a system call for each.
const MAX_MSRS: usize = 2048;
/// In the type of the task register. It is always set in a saved state.
const TASK_BUSY: u8 = 2;

#[derive(Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub(super) struct SavedVcpu {
    pub(super) cpuid: Vec<Raw<kvm_cpuid_entry2>>,
    mp_state: u32,
    pub(super) regs: Raw<kvm_regs>,
    pub(super) sregs: Raw<kvm_sregs>,
    pub(super) xsave: Vec<u32>,
    xcrs: Raw<kvm_xcrs>,
    debug_regs: Raw<kvm_debugregs>,
    pub(super) msrs: Vec<Msr>,
    lapic: Raw<kvm_lapic_state>,
    events: Raw<kvm_vcpu_events>,
}

impl Section for SavedVcpu {
    const KIND: &'static str = "x86vcpu";
    const VERSION: u32 = 1;
}

impl SavedVcpu {
    /// Refuses what KVM would wrongly accept, or would refuse too late.
    pub(super) fn check(&self) -> Result<()> {
        let (leaves, msrs) = (self.cpuid.len(), self.msrs.len());
        Err(Error::Snapshot(if leaves > KVM_MAX_CPUID_ENTRIES {
            format!("a vCPU has {leaves} CPUID leaves, and the limit is {KVM_MAX_CPUID_ENTRIES}")
        } else if msrs > MAX_MSRS {
            format!("a vCPU has {msrs} MSRs, and the limit is {MAX_MSRS}")
        } else if self.xsave.len() < XSAVE_BASE_WORDS {
            "a vCPU's XSAVE area is too short".into()
        } else if self.cpuid.iter().any(|leaf| allows_nesting(&leaf.0)) {
            "a vCPU has nested virtualization, which calve gives to no guest".into()
        } else {
            return Ok(());
        }))
    }
}

/// A debug exception at which KVM has stopped a vCPU.
#[derive(Clone, Copy, Debug)]
pub struct Trap(pub(super) kvm_debug_exit_arch);

/// A virtual CPU.
#[derive(Debug)]
pub struct Vcpu {
    pub(super) fd: VcpuFd,
    /// As it was set. KVM's own copy changes with the guest's control registers.
    cpuid: Vec<kvm_cpuid_entry2>,
    pub(super) msr_indices: Vec<u32>,
    /// The size of this host's XSAVE area, or 0 if KVM predates larger ones.
    xsave_words: usize,
    /// The boot vCPU never waits for an INIT.
    is_boot_vcpu: bool,
}

impl Vcpu {
    pub(super) fn new(vm: &VmFd, id: u8, cpuid: Vec<kvm_cpuid_entry2>) -> Result<Self> {
        let fd = vm.create_vcpu(id.into()).during("create a vCPU")?;
        let table = CpuId::from_entries(&cpuid)
            .map_err(|_| Error::Unsupported(format!("a vCPU has {} CPUID leaves", cpuid.len())))?;
        fd.set_cpuid2(&table).during("set a vCPU's CPUID")?;
        let xsave_words = (vm.check_extension_int(Cap::Xsave2).max(0) as usize).div_ceil(4);
        Ok(Self { fd, cpuid, msr_indices: Vec::new(), xsave_words, is_boot_vcpu: id == 0 })
    }

    /// Runs the guest until it needs the VMM. With `finish_only`, KVM just completes the
    /// access behind the last exit, which a saved state could not describe half done.
    #[allow(unsafe_code)]
    pub fn run(&mut self, finish_only: bool) -> VcpuExit<'_> {
        self.fd.set_kvm_immediate_exit(finish_only.into());
        // kvm-ioctls runs the accesses to a port together, and does not tell their size.
        let exit = &raw const self.fd.get_kvm_run().__bindgen_anon_1;
        // SAFETY: The page lasts as long as the vCPU, and a port's data lies beyond the union.
        let size = || usize::from(unsafe { (&raw const (*exit).io.size).read_volatile() }).max(1);
        match self.fd.run() {
            Ok(KvmExit::IoIn(port, data)) => {
                VcpuExit::Read(Space::Port, port.into(), data.chunks_mut(size()))
            }
            Ok(KvmExit::IoOut(port, data)) => {
                VcpuExit::Write(Space::Port, port.into(), data.chunks(size()))
            }
            Ok(KvmExit::MmioRead(address, data)) => {
                VcpuExit::Read(Space::Memory, address, data.chunks_mut(usize::MAX))
            }
            Ok(KvmExit::MmioWrite(address, data)) => {
                VcpuExit::Write(Space::Memory, address, data.chunks(usize::MAX))
            }
            Ok(KvmExit::Debug(trap)) => VcpuExit::Trap(Trap(trap)),
            Ok(KvmExit::Shutdown) => VcpuExit::TripleFault,
            Ok(KvmExit::MemoryFault { .. }) => VcpuExit::MemoryFault,
            Ok(KvmExit::InternalError) => VcpuExit::Failed("KVM had an internal error".into()),
            Ok(KvmExit::FailEntry(reason, _)) => {
                VcpuExit::Failed(format!("the CPU refused the guest's state (reason {reason:#x})"))
            }
            Ok(other) => VcpuExit::Failed(format!("KVM stopped the guest with {other:?}")),
            Err(error) => match error.errno() {
                libc::EAGAIN if self.is_boot_vcpu => VcpuExit::Failed(
                    "KVM cannot start its own thread; raise the limit on processes".into(),
                ),
                // EAGAIN follows an INIT.
                libc::EINTR | libc::EAGAIN => VcpuExit::Interrupted,
                libc::EFAULT | libc::EHWPOISON => VcpuExit::MemoryFault,
                _ => VcpuExit::Failed(format!("KVM cannot run the guest: {error}")),
            },
        }
    }

    /// Adds the details that KVM has, and the instruction's address, to the reason in
    /// [`VcpuExit::Failed`].
    #[allow(unsafe_code)]
    pub fn describe_failure(&mut self, reason: &str) -> String {
        let run = self.fd.get_kvm_run();
        // SAFETY: Every member of the union is plain integers.
        let suberror = unsafe { run.__bindgen_anon_1.internal.suberror };
        let reason = match (run.exit_reason, suberror) {
            (KVM_EXIT_INTERNAL_ERROR, KVM_INTERNAL_ERROR_EMULATION) => {
                "KVM cannot emulate the guest's instruction".into()
            }
            (KVM_EXIT_INTERNAL_ERROR, _) => format!("{reason} of kind {suberror}"),
            _ => reason.into(),
        };
        match self.fd.get_regs() {
            Ok(regs) => format!("{reason} at {:#x}", regs.rip),
            Err(_) => reason,
        }
    }

    /// Whether the reset that the guest has just asked for follows a kernel panic.
    ///
    /// With `reboot=panic_warm`, Linux asks the BIOS for a warm start after a panic and only then.
    /// Boot loaders ask for one too, but not from long mode.
    pub fn resets_after_panic(&self, memory: &GuestMemoryMmap) -> bool {
        const BIOS_RESET_FLAG: GuestAddress = GuestAddress(0x472);
        const WARM: u16 = 0x1234;
        memory.read_obj::<u16>(BIOS_RESET_FLAG).is_ok_and(|flag| flag == WARM)
            && self.fd.get_sregs().is_ok_and(|sregs| sregs.cs.l == 1)
    }

    /// Maps these guest addresses for every vCPU, so that the guest takes no fault on them. A page
    /// that is still shared is mapped for reading. It needs Linux 6.11 and nested paging, and stops
    /// at the first failure: the guest can always take the faults itself.
    #[allow(unsafe_code)]
    pub fn prefault(&self, ranges: impl IntoIterator<Item = Range<u64>>) {
        for Range { start, end } in ranges {
            let mut left =
                kvm_pre_fault_memory { gpa: start, size: end - start, ..Default::default() };
            while left.size > 0 {
                // SAFETY: KVM only reads the request and writes back what is left of it.
                if unsafe { ioctl_with_mut_ref(&self.fd, PRE_FAULT_MEMORY, &mut left) } != 0 {
                    return;
                }
            }
        }
    }

    /// Tells the guest that it was stopped, so that it does not take the gap for a lock-up.
    pub fn announce_pause(&self) {
        // This fails only if the guest does not use kvmclock, and then there is nobody to tell.
        let _ = self.fd.kvmclock_ctrl();
    }

    pub(super) fn save(&self) -> Result<SavedVcpu> {
        let fd = &self.fd;
        Ok(SavedVcpu {
            cpuid: self.cpuid.iter().copied().map(Raw).collect(),
            // First, because it takes in pending INIT and SIPI signals, which change the rest.
            mp_state: fd.get_mp_state().during("read a vCPU's run state")?.mp_state,
            regs: Raw(self.read_regs()?),
            sregs: Raw(self.read_sregs()?),
            xsave: self.read_xsave()?,
            xcrs: Raw(fd.get_xcrs().during("read a vCPU's XCRs")?),
            debug_regs: Raw(fd.get_debug_regs().during("read a vCPU's debug registers")?),
            // The deadline before the local APIC: a timer that fires in between is then saved
            // twice, and in the other order not at all.
            msrs: msr::read(fd, &self.msr_indices)?,
            lapic: Raw(fd.get_lapic().during("read a local APIC")?),
            events: Raw(fd.get_vcpu_events().during("read a vCPU's pending events")?),
        })
    }

    /// Needs the TSC set: KVM drops a deadline that comes before the TSC or the local APIC.
    pub(super) fn restore(&mut self, saved: &SavedVcpu, tsc_error: i64) -> Result<()> {
        let fd = &self.fd;
        fd.set_mp_state(kvm_mp_state { mp_state: saved.mp_state })
            .during("set a vCPU's run state")?;
        self.write_regs(&saved.regs.0)?;
        self.write_sregs(saved.sregs.0)?;
        self.write_xsave(&saved.xsave)?;
        fd.set_xcrs(&saved.xcrs.0).during("set a vCPU's XCRs")?;
        fd.set_debug_regs(&saved.debug_regs.0).during("set a vCPU's debug registers")?;
        fd.set_lapic(&saved.lapic.0).during("set a local APIC")?;
        let msrs: Vec<_> = saved.msrs.iter().map(|msr| msr.following_tsc(tsc_error)).collect();
        self.msr_indices = msr::restore(fd, &msrs)?;
        // Last, because setting the registers clears a pending exception.
        fd.set_vcpu_events(&saved.events.0).during("set a vCPU's pending events")?;
        Ok(())
    }

    /// Has KVM flush the TLB, which it does only for a control register that changes.
    pub(super) fn forget_translations(&self) -> Result<()> {
        const WRITE_THROUGH: u64 = 1 << 3;
        let sregs = self.read_sregs()?;
        self.write_sregs(kvm_sregs { cr3: sregs.cr3 ^ WRITE_THROUGH, ..sregs })
    }

    pub(super) fn read_regs(&self) -> Result<kvm_regs> {
        self.fd.get_regs().during("read a vCPU's registers")
    }

    pub(super) fn write_regs(&self, regs: &kvm_regs) -> Result<()> {
        self.fd.set_regs(regs).during("set a vCPU's registers")
    }

    pub(super) fn read_sregs(&self) -> Result<kvm_sregs> {
        let mut sregs = self.fd.get_sregs().during("read a vCPU's system registers")?;
        sregs.tr.type_ |= TASK_BUSY;
        Ok(sregs)
    }

    /// AMD-V keeps the busy bit clear, and KVM adds it when it is read. QEMU's emulation of AMD-V
    /// ignores the I/O bitmap of a task that is given back with it.
    pub(super) fn write_sregs(&self, mut sregs: kvm_sregs) -> Result<()> {
        if is_amd(&self.cpuid) {
            sregs.tr.type_ &= !TASK_BUSY;
        }
        self.fd.set_sregs(&sregs).during("set a vCPU's system registers")
    }

    fn host_sized_xsave(&self) -> Xsave {
        let extra = self.xsave_words.saturating_sub(XSAVE_BASE_WORDS);
        Xsave::new(extra).expect("an XSAVE area is a few pages")
    }

    #[allow(unsafe_code)]
    pub(super) fn read_xsave(&self) -> Result<Vec<u32>> {
        const OPERATION: &str = "read a vCPU's vector registers";
        if self.xsave_words == 0 {
            return Ok(self.fd.get_xsave().during(OPERATION)?.region.into());
        }
        let mut xsave = self.host_sized_xsave();
        // SAFETY: The buffer has the size that KVM_CAP_XSAVE2 gave for this VM.
        unsafe { self.fd.get_xsave2(&mut xsave) }.during(OPERATION)?;
        Ok([&xsave.as_fam_struct_ref().xsave.region[..], xsave.as_slice()].concat())
    }

    #[allow(unsafe_code)]
    pub(super) fn write_xsave(&self, words: &[u32]) -> Result<()> {
        let (base, extra) = words.split_first_chunk().expect("an area is checked, or from KVM");
        let mut xsave = self.host_sized_xsave();
        // What does not fit belongs to a feature that this host lacks. KVM refuses the area if
        // its header says that the feature was in use.
        xsave.as_mut_slice().iter_mut().zip(extra).for_each(|(word, &saved)| *word = saved);
        // SAFETY: The length field is left alone, and the buffer has the size that KVM reads.
        unsafe {
            xsave.as_mut_fam_struct().xsave.region = *base;
            self.fd.set_xsave2(&xsave).during("set a vCPU's vector registers")
        }
    }
}
