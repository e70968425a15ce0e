//! The ioctls that calve uses on KVM once it is confined, for the seccomp filter.

use kvm_bindings::*;
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

const fn plain(number: u32) -> u64 {
    ioctl_expr(_IOC_NONE, KVMIO, number, 0)
}

const fn get<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_READ, KVMIO, number, size_of::<T>() as u32)
}

const fn set<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_WRITE, KVMIO, number, size_of::<T>() as u32)
}

const fn query<T>(number: u32) -> u64 {
    ioctl_expr(_IOC_READ | _IOC_WRITE, KVMIO, number, size_of::<T>() as u32)
}

pub(super) const CLEAR_DIRTY_LOG: u64 = query::<kvm_clear_dirty_log>(0xc0);
pub(super) const PRE_FAULT_MEMORY: u64 = query::<kvm_pre_fault_memory>(0xd5);
pub(super) const REINJECT_CONTROL: u64 = plain(0x71);
pub(super) const IOEVENTFD: u64 = set::<kvm_ioeventfd>(0x79);
pub(super) const SET_DEVICE_ATTR: u64 = set::<kvm_device_attr>(0xe1);
pub(super) const GET_DEVICE_ATTR: u64 = set::<kvm_device_attr>(0xe2);

/// Every KVM ioctl. A filter tries them in order, so the frequent ones come first.
pub const KVM_IOCTLS: &[u64] = &[
    plain(0x80),                              // KVM_RUN
    set::<kvm_irq_level>(0x61),               // KVM_IRQ_LINE
    set::<kvm_msi>(0xa5),                     // KVM_SIGNAL_MSI
    plain(0x01),                              // KVM_CREATE_VM
    query::<kvm_msr_list>(0x02),              // KVM_GET_MSR_INDEX_LIST
    plain(0x03),                              // KVM_CHECK_EXTENSION
    plain(0x04),                              // KVM_GET_VCPU_MMAP_SIZE
    query::<kvm_cpuid2>(0x05),                // KVM_GET_SUPPORTED_CPUID
    plain(0x41),                              // KVM_CREATE_VCPU
    set::<kvm_dirty_log>(0x42),               // KVM_GET_DIRTY_LOG
    set::<kvm_userspace_memory_region>(0x46), // KVM_SET_USER_MEMORY_REGION
    plain(0x47),                              // KVM_SET_TSS_ADDR
    set::<u64>(0x48),                         // KVM_SET_IDENTITY_MAP_ADDR
    plain(0x60),                              // KVM_CREATE_IRQCHIP
    query::<kvm_irqchip>(0x62),               // KVM_GET_IRQCHIP
    get::<kvm_irqchip>(0x63),                 // KVM_SET_IRQCHIP, which is declared as a read
    set::<kvm_pit_config>(0x77),              // KVM_CREATE_PIT2
    set::<kvm_clock_data>(0x7b),              // KVM_SET_CLOCK
    get::<kvm_clock_data>(0x7c),              // KVM_GET_CLOCK
    get::<kvm_regs>(0x81),                    // KVM_GET_REGS
    set::<kvm_regs>(0x82),                    // KVM_SET_REGS
    get::<kvm_sregs>(0x83),                   // KVM_GET_SREGS
    set::<kvm_sregs>(0x84),                   // KVM_SET_SREGS
    query::<kvm_msrs>(0x88),                  // KVM_GET_MSRS
    set::<kvm_msrs>(0x89),                    // KVM_SET_MSRS
    get::<kvm_lapic_state>(0x8e),             // KVM_GET_LAPIC
    set::<kvm_lapic_state>(0x8f),             // KVM_SET_LAPIC
    set::<kvm_cpuid2>(0x90),                  // KVM_SET_CPUID2
    query::<kvm_cpuid2>(0x91),                // KVM_GET_CPUID2
    get::<kvm_mp_state>(0x98),                // KVM_GET_MP_STATE
    set::<kvm_mp_state>(0x99),                // KVM_SET_MP_STATE
    set::<kvm_guest_debug>(0x9b),             // KVM_SET_GUEST_DEBUG
    get::<kvm_pit_state2>(0x9f),              // KVM_GET_PIT2
    set::<kvm_pit_state2>(0xa0),              // KVM_SET_PIT2
    get::<kvm_vcpu_events>(0x9f),             // KVM_GET_VCPU_EVENTS
    set::<kvm_vcpu_events>(0xa0),             // KVM_SET_VCPU_EVENTS
    get::<kvm_debugregs>(0xa1),               // KVM_GET_DEBUGREGS
    set::<kvm_debugregs>(0xa2),               // KVM_SET_DEBUGREGS
    plain(0xa2),                              // KVM_SET_TSC_KHZ
    plain(0xa3),                              // KVM_GET_TSC_KHZ
    set::<kvm_enable_cap>(0xa3),              // KVM_ENABLE_CAP
    get::<kvm_xsave>(0xa4),                   // KVM_GET_XSAVE
    set::<kvm_xsave>(0xa5),                   // KVM_SET_XSAVE
    get::<kvm_xcrs>(0xa6),                    // KVM_GET_XCRS
    set::<kvm_xcrs>(0xa7),                    // KVM_SET_XCRS
    plain(0xad),                              // KVM_KVMCLOCK_CTRL
    get::<kvm_xsave>(0xcf),                   // KVM_GET_XSAVE2
    CLEAR_DIRTY_LOG,
    PRE_FAULT_MEMORY,
    IOEVENTFD,
    SET_DEVICE_ATTR,
    GET_DEVICE_ATTR,
    REINJECT_CONTROL,
];
