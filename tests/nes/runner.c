// A tiny side-scroller for the NES. It keeps its state at the addresses that q.env.mario reads, and has
// nothing else of any other game. tests/nes/build.sh compiles it with cc65.
typedef unsigned char u8;
#define AT(address) (*(u8 *)(address))

#define STATE AT(0x0e)
#define ENEMY_ACTIVE AT(0x0f)
#define ENEMY_TYPE AT(0x16)
#define FLAG_TYPE AT(0x17)
#define FOOTING AT(0x1d)
#define ENEMY_DIRECTION AT(0x46)
#define X_PAGE AT(0x6d)
#define ENEMY_PAGE AT(0x6e)
#define X_LOW AT(0x86)
#define ENEMY_LOW AT(0x87)
#define Y_PAGE AT(0xb5)
#define ENEMY_Y AT(0xcf)
#define Y AT(0x3b8)
#define TILES ((u8 *)0x500) // two pages of 13 rows of 16
#define TIMER ((u8 *)0x7f8)

#define PPU_CONTROL AT(0x2000)
#define PPU_MASK AT(0x2001)
#define PPU_SCROLL AT(0x2005)
#define PPU_ADDRESS AT(0x2006)
#define PPU_DATA AT(0x2007)
#define SPRITES ((u8 *)0x200)
#define JOYPAD AT(0x4016)

enum { RIGHT = 0x01, START = 0x10, B = 0x40, A = 0x80 };
enum { ALIVE = 8, DYING = 0x0b };
enum { ON_GROUND, IN_AIR, ON_POLE = 3 };
enum { GROUND = 0x54, PIPE = 0x14, POLE = 0x25, COIN = 0xc2 };
enum { GROUND_ROW = 11, STANDING_Y = 176, ENEMY_COLUMN = 28, POLE_COLUMN = 60 };

// A column each: ground, a pit, a pipe three tiles high, a coin or the flagpole.
static const char LEVEL[] = "......o..__.......|..............___........|.......__......F...........";
static const u8 PALETTE[] = {0x21, 0x17, 0x1a, 0x38};
static const u8 SPRITE_PALETTE[] = {0x21, 0x16, 0x0f, 0x30};

void wait_for_frame(void); // in start.s

static u8 pad, previous_pad, rising, frames, loaded;
static unsigned x, enemy_x, camera;

static u8 tile_of(u8 column, u8 row) {
    char kind = LEVEL[column];
    if (row >= GROUND_ROW) return kind == '_' ? 0 : GROUND;
    if (kind == '|' && row >= GROUND_ROW - 3) return PIPE;
    if (kind == 'F' && row >= 2) return POLE;
    return kind == 'o' && row == GROUND_ROW - 1 ? COIN : 0;
}

static void aim_ppu(unsigned address) {
    PPU_ADDRESS = address >> 8;
    PPU_ADDRESS = address;
}

// Puts the next column into RAM, and its 8-pixel patterns into `strip`.
static u8 strip[13], strip_column = 0xff;
static void load_column(void) {
    u8 row, tile, *cell = TILES + (loaded & 16 ? 208 : 0) + (loaded & 15);
    for (row = 0; row < 13; ++row, cell += 16) {
        *cell = tile = tile_of(loaded, row);
        strip[row] = tile == GROUND ? 1 : tile == PIPE ? 2 : tile ? 3 : 0;
    }
    strip_column = loaded++;
}

static void draw_strip(void) {
    static u8 row, half;
    if (strip_column == 0xff) return;
    PPU_CONTROL = 0x84; // each write moves down a row
    for (half = 0; half < 2; ++half) {
        PPU_ADDRESS = strip_column & 16 ? 0x24 : 0x20;
        PPU_ADDRESS = 0x80 + (u8)((strip_column & 15) << 1) + half;
        for (row = 0; row < 13; ++row) {
            PPU_DATA = strip[row];
            PPU_DATA = strip[row];
        }
    }
    strip_column = 0xff;
}

static void next_frame(void) {
    u8 i;
    wait_for_frame();
    draw_strip();
    PPU_CONTROL = 0x80 | (camera >> 8 & 1);
    PPU_SCROLL = camera;
    PPU_SCROLL = 0;
    previous_pad = pad;
    JOYPAD = 1;
    JOYPAD = 0;
    for (i = 0; i < 8; ++i) pad = pad << 1 | (JOYPAD & 1);
}

// `feet` is the pixel row, counted as Y is, so 32 above the screen's.
static u8 is_solid(unsigned at, u8 feet) {
    u8 tile = feet < 208 ? tile_of(at >> 4, feet >> 4) : 0;
    return tile == GROUND || tile == PIPE;
}

static void move_player(void) {
    u8 speed = !(pad & RIGHT) ? 0 : pad & B ? 3 : 1 + (frames & 1);
    if (!is_solid(x + speed + 12, Y - 1)) x += speed;
    if (FOOTING == ON_GROUND && (pad & A) && !(previous_pad & A)) rising = 16;
    if (!(pad & A)) rising = 0;
    if (rising) {
        --rising;
        Y -= 4;
        FOOTING = IN_AIR;
    } else if (is_solid(x + 4, Y) || is_solid(x + 12, Y)) {
        FOOTING = ON_GROUND;
    } else {
        Y += 4;
        FOOTING = IN_AIR;
    }
    if (Y > 216) Y_PAGE = 2;
    if (x >> 4 >= POLE_COLUMN - 1) FOOTING = ON_POLE;
}

static void move_enemy(void) {
    if (frames & 1) enemy_x += ENEMY_DIRECTION == 1 ? 1 : -1;
    if (enemy_x <= (ENEMY_COLUMN - 2) * 16) ENEMY_DIRECTION = 1;
    if (enemy_x >= ENEMY_COLUMN * 16) ENEMY_DIRECTION = 2;
    if (x + 10 > enemy_x && x < enemy_x + 10 && Y > STANDING_Y - 12) STATE = DYING;
}

static void tick(void) {
    u8 digit = 2;
    while (digit > 0 && TIMER[digit] == 0) TIMER[digit--] = 9;
    --TIMER[digit];
}

static void place_figure(u8 *sprite, unsigned at, u8 top, u8 pattern) {
    u8 i, is_seen = at - camera < 240;
    for (i = 0; i < 4; ++i, sprite += 4) {
        sprite[0] = is_seen ? top + (i & 2 ? 7 : -1) : 0xff;
        sprite[1] = pattern;
        sprite[3] = (u8)(at - camera) + (i & 1 ? 8 : 0);
    }
}

static void publish(void) {
    X_PAGE = x >> 8;
    X_LOW = x;
    ENEMY_PAGE = enemy_x >> 8;
    ENEMY_LOW = enemy_x;
    camera = x > 96 ? x - 96 : 0;
    place_figure(SPRITES, x, Y + 16, 1);
    place_figure(SPRITES + 16, enemy_x, ENEMY_Y + 8, 2);
    if (loaded < sizeof LEVEL - 1 && loaded < (camera >> 4) + 20) load_column();
}

static void set_up_screen(void) {
    unsigned i;
    aim_ppu(0x2000);
    for (i = 0; i < 0x800; ++i) PPU_DATA = 0;
    aim_ppu(0x2188); // the title is a row of discs
    for (i = 0; i < 16; ++i) PPU_DATA = 3;
    aim_ppu(0x3f00);
    for (i = 0; i < 20; ++i) PPU_DATA = (i < 16 ? PALETTE : SPRITE_PALETTE)[i & 3];
    for (i = 0; i < 256; i += 4) SPRITES[i] = 0xff;
    PPU_CONTROL = 0x80;
    PPU_MASK = 0x1e;
}

int main(void) {
    set_up_screen();
    do next_frame();
    while (!(pad & START));

    x = 40, Y = STANDING_Y, Y_PAGE = 1, STATE = ALIVE, FLAG_TYPE = 0x31;
    enemy_x = ENEMY_COLUMN * 16, ENEMY_Y = STANDING_Y + 8, ENEMY_ACTIVE = 1, ENEMY_TYPE = 6;
    TIMER[0] = 4;
    for (;;) {
        next_frame();
        if (STATE != ALIVE || Y_PAGE > 1 || FOOTING == ON_POLE) continue;
        move_player();
        move_enemy();
        if (++frames == 24) frames = 0, tick();
        publish();
    }
    return 0;
}
