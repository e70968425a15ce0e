# A ROM of 4 KiB that answers as the probe guest does. It leaves a mark in the CMOS and in RAM, and
# reads a byte from fw_cfg. Its answer to any line is those marks, a byte of its own, and fw_cfg's next.
    .code16
    .intel_syntax noprefix

start:
    mov sp, 0x7000
    mov byte ptr [0x7000], 0x22
    mov al, 0x40
    out 0x70, al
    mov al, 0x11
    out 0x71, al
    call next_in_fw_cfg
answer:
    mov al, '='
    call print
    mov al, ' '
    call print
    in al, 0x71
    call print_byte
    mov al, [0x7000]
    call print_byte
    mov al, cs:[0xffff]
    call print_byte
    call next_in_fw_cfg
    call print_byte
    mov al, '\n'
    call print
await_line:
    mov dx, 0x3fd
    in al, dx
    test al, 1
    jz await_line
    mov dx, 0x3f8
    in al, dx
    cmp al, '\n'
    jne await_line
    jmp answer

next_in_fw_cfg:
    mov dx, 0x511
    in al, dx
    ret

print_byte:
    push ax
    shr al, 4
    call print_digit
    pop ax
print_digit:
    and al, 0xf
    add al, '0'
    cmp al, '9'
    jbe print
    add al, 'a' - '9' - 1
print:
    mov dx, 0x3f8
    out dx, al
    ret

    .org 0xff0
    jmp start
    .org 0xfff
    .byte 0x33
