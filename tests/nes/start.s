; The cartridge around runner.c: its header, its patterns, and the code that runs at reset and at each frame.
.export _wait_for_frame, __STARTUP__ : absolute = 1
.import _main, copydata
.importzp sp

.segment "HEADER"
.byte "NES", $1a, 1, 1, 1 ; 16 KiB of program, 8 KiB of patterns, screens side by side

.bss
frame_count: .res 1

.code
reset:
    sei
    ldx #$ff
    txs
    inx
    stx $2000
    stx $2001
    txa
clear:
.repeat 8, page
    sta page * $100, x
.endrepeat
    inx
    bne clear
.repeat 2 ; the picture unit needs two frames to warm up
:   bit $2002
    bpl :-
.endrepeat
    lda #5 ; C's stack grows down from $500
    sta sp + 1
    jsr copydata
    jmp _main

_wait_for_frame:
    lda frame_count
:   cmp frame_count
    beq :-
    rts

on_frame:
    pha
    lda #2 ; the sprites are in page 2
    sta $4014
    inc frame_count
    pla
on_interrupt:
    rti

.segment "VECTORS"
.word on_frame, reset, on_interrupt

; Pattern n is drawn in colour n: nothing, a brick, a plain square and a disc.
.segment "PATTERNS"
.res 16
.byte $fe, $fe, $fe, $fe, $fe, $fe, $fe, $00
.res 16
.res 8, $ff
.repeat 2
.byte $3c, $7e, $ff, $ff, $ff, $ff, $7e, $3c
.endrepeat
