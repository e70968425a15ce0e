//! A KVM virtual machine: memory slots, interrupt controllers and vCPUs, new or restored.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use calve_snapshot::StateWriter;
use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_NOTIFY_VMEXIT, KVM_MEM_LOG_DIRTY_PAGES,
    KVM_PIT_SPEAKER_DUMMY, KVM_PMU_CAP_DISABLE, KVM_X86_NOTIFY_VMEXIT_ENABLED, kvm_enable_cap,
    kvm_pit_config, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion};

use super::board::{Board, KVM_TSS};
use super::clock::SavedClock;
use super::cpu::{CpuConfig, SavedCpu};
use super::firmware::{MappedRom, Rom};
use super::kvm::{check_addressable, create_vm};
use super::saved::{SavedChipset, SavedVm};
use super::vcpu::{SavedVcpu, Vcpu};
use super::{acpi, boot, cpu, pit};
use crate::error::{During, Result};
use crate::{Boot, Start};

/// A virtual machine in KVM.
#[derive(Debug)]
pub struct Vm {
    pub(super) fd: VmFd,
    memory: GuestMemoryMmap,
    board: Board,
    cpu: SavedCpu,
    rom: Option<MappedRom>,
    pub(super) files: Mutex<Vec<MappedFile>>,
}

/// A file in the guest's address space.
#[derive(Debug)]
pub(super) struct MappedFile {
    /// The guest address after its last byte.
    pub(super) end: u64,
    /// KVM uses it for as long as the VM lives.
    pub(super) _mapping: MmapRegion,
}

impl Vm {
    /// Creates a VM over `memory`, and its vCPUs, which are ready to run.
    ///
    /// The VM keeps the memory mapped, so drop the vCPUs first.
    pub fn new(
        kvm: &Kvm,
        board: &Board,
        memory: &GuestMemoryMmap,
        start: &Start<'_>,
    ) -> Result<(Arc<Self>, Vec<Vcpu>)> {
        board.ram.iter().try_for_each(|ram| check_addressable(ram.end))?;
        let (fd, cpu, files) = (create_vm(kvm)?, SavedCpu::default(), Default::default());
        let mut vm =
            Self { fd, memory: memory.clone(), board: board.clone(), cpu, rom: None, files };
        vm.restrict();
        log::trace!("VM created");
        // Memory comes first: after the irqchip, each slot waits milliseconds for a grace period.
        vm.set_memory_slots(false)?;
        vm.rom = vm.map_rom(start)?;
        log::trace!("memory given to KVM");
        let tss = if vm.has_firmware() { MappedRom::KVM_TSS } else { KVM_TSS };
        vm.fd.set_tss_address(tss).during("place KVM's task state segment")?;
        vm.fd.create_irq_chip().during("create the interrupt controllers")?;
        let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
        vm.fd.create_pit2(pit).during("create the interval timer")?;
        log::trace!("interrupt controllers and timer created");
        let vcpus = match start {
            Start::Boot(boot) => vm.boot(kvm, boot)?,
            Start::Restore { saved, advance_clock, before_state } => {
                if !saved.cpu.passes_quick_check(kvm, &saved.vcpus)? {
                    saved.check_host(kvm)?;
                }
                vm.cpu = saved.cpu.on_this_host();
                let restored = vm.restore(saved, *advance_clock, before_state);
                restored.map_err(|error| saved.explain_failure(error, kvm))?
            }
        };
        log::trace!("vCPUs ready");
        let vm = Arc::new(vm);
        // The vendor is known without an instruction that may trap.
        if vm.cpu.needs.vendor() == "AuthenticAMD" && pit::host_has_avic() {
            // No start waits for this, and its failure costs only speed.
            let vm = vm.clone();
            let _ = std::thread::Builder::new().spawn(move || pit::stop_reinjecting(&vm.fd));
        }
        Ok((vm, vcpus))
    }

    /// Turns off what a guest should not have, where this KVM supports that.
    fn restrict(&self) {
        // On AMD, CPUID does not hide the oldest counters. No snapshot holds them.
        let _ = self.enable(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE);
        // Otherwise a guest can keep an Intel core from ever taking an interrupt.
        let _ = self.enable(KVM_CAP_X86_NOTIFY_VMEXIT, KVM_X86_NOTIFY_VMEXIT_ENABLED);
    }

    pub(super) fn enable(&self, cap: u32, flags: u32) -> std::io::Result<()> {
        let request = kvm_enable_cap { cap, args: [flags.into(), 0, 0, 0], ..Default::default() };
        Ok(self.fd.enable_cap(&request)?)
    }

    /// Sets the memory slots, with or without dirty logging.
    #[allow(unsafe_code)]
    pub(super) fn set_memory_slots(&self, is_logged: bool) -> Result<()> {
        (0..).zip(self.memory.iter()).try_for_each(|(slot, region)| {
            let slot = kvm_userspace_memory_region {
                slot,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
                flags: if is_logged { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
            };
            // SAFETY: The regions do not overlap, and `self.memory` keeps them mapped.
            unsafe { self.fd.set_user_memory_region(slot) }.during("give KVM the guest's memory")
        })
    }

    fn map_rom(&self, start: &Start<'_>) -> Result<Option<MappedRom>> {
        match start {
            Start::Boot(boot) if boot.is_firmware => {
                let rom = Rom::read(boot.kernel)?;
                rom.load(&self.board, &self.memory, &acpi::tables(&self.board, boot));
                rom.map(&self.fd).map(Some)
            }
            Start::Boot(_) => Ok(None),
            Start::Restore { saved, .. } => {
                saved.rom.as_ref().map(|rom| rom.map(&self.fd)).transpose()
            }
        }
    }

    fn boot(&mut self, kvm: &Kvm, boot: &Boot<'_>) -> Result<Vec<Vcpu>> {
        let load = || boot::load(&self.board, &self.memory, boot);
        let entry = (!boot.is_firmware).then(load).transpose()?;
        let (cpu, vcpus) = cpu::create(kvm, &self.fd, self.board.vcpus, boot)?;
        self.cpu = cpu;
        // The others wait for the first to start them.
        entry.map_or(Ok(()), |entry| entry.set_registers(&vcpus[0].fd))?;
        Ok(vcpus)
    }

    fn restore(
        &self,
        saved: &SavedVm,
        advance_clock: bool,
        before_state: &dyn Fn(&Vcpu),
    ) -> Result<Vec<Vcpu>> {
        let create = |(id, vcpu): (u8, &SavedVcpu)| {
            Vcpu::new(&self.fd, id, vcpu.cpuid.iter().map(|leaf| leaf.0).collect())
        };
        let mut vcpus = (0..).zip(&saved.vcpus).map(create).collect::<Result<Vec<_>>>()?;
        before_state(&vcpus[0]);
        let advance = if advance_clock { saved.clock.age() } else { Duration::ZERO };
        self.set_state(saved, &mut Vec::from_iter(&mut vcpus), advance)?;
        Ok(vcpus)
    }

    /// Puts the vCPUs, which must be stopped, the chipset and the clocks back as they were `saved`.
    /// The VM was restored from that state, and its RAM has been put back already.
    pub fn rewind(&self, saved: &SavedVm, vcpus: &mut [&mut Vcpu]) -> Result<()> {
        vcpus.iter().try_for_each(|vcpu| vcpu.forget_translations())?;
        self.set_state(saved, vcpus, Duration::ZERO)
    }

    /// Drops KVM's shadows of the guest's page tables, which do not follow this process's writes to
    /// RAM. It also stops the dirty log.
    #[allow(unsafe_code)]
    pub fn forget_shadow_pages(&self) -> Result<()> {
        for slot in 0..self.memory.num_regions() as u32 {
            let empty = kvm_userspace_memory_region { slot, ..Default::default() };
            // SAFETY: A size of zero deletes the slot, and names no memory.
            unsafe { self.fd.set_user_memory_region(empty) }.during("take memory from KVM")?;
        }
        self.set_memory_slots(false)
    }

    fn set_state(&self, saved: &SavedVm, vcpus: &mut [&mut Vcpu], advance: Duration) -> Result<()> {
        let fds: Vec<_> = vcpus.iter().map(|vcpu| &vcpu.fd).collect();
        let tsc_error = saved.clock.restore(&self.fd, &fds, advance)?;
        for (vcpu, saved) in vcpus.iter_mut().zip(&saved.vcpus) {
            vcpu.restore(saved, tsc_error)?;
        }
        // After the local APICs, because the IOAPIC delivers its pending interrupts to them.
        saved.chipset.restore(&self.fd)
    }

    /// Saves the board, the vCPUs, which must be stopped, the chipset and the clocks.
    pub fn save(&self, vcpus: &[&Vcpu], state: &mut StateWriter) -> Result<()> {
        state.add(&self.board);
        state.add(&self.cpu);
        self.rom.iter().for_each(|rom| state.add(&rom.save()));
        for vcpu in vcpus {
            state.add(&vcpu.save()?);
        }
        state.add(&SavedChipset::read(&self.fd)?);
        let fds: Vec<_> = vcpus.iter().map(|vcpu| &vcpu.fd).collect();
        state.add(&SavedClock::read(&self.fd, &fds)?);
        Ok(())
    }

    /// The machine's size, addresses and interrupt lines.
    pub fn board(&self) -> &Board {
        &self.board
    }

    /// The config that its CPU was booted with, and whether its cores have two threads.
    pub fn cpu_config(&self) -> (&CpuConfig, bool) {
        (&self.cpu.config, self.cpu.has_smt)
    }

    /// Whether it has a ROM.
    pub(super) fn has_firmware(&self) -> bool {
        self.rom.is_some()
    }

    /// The guest's RAM.
    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }
}
