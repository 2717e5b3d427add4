causes:
  fields: [cause, effect]
  weight: 1.5
  tellings: |
    {when}{cause}. [soon |then |now |||]{effect}.
    {when}{cause}, [and|so|and so|and soon] {effect}.
    when {cause}, {effect}.
    {cause}. oh! {effect}.
  facts: |
    it rained [all day|hard|all night]; [the ground was wet|there were puddles everywhere|the grass got wet]
    {name} [went out|played|stood] in the rain; {he} got [all |very |]wet
    {name} [jumped|stepped] in a [muddy |]puddle; {his} [shoes|socks|feet] [got|were] [wet|muddy]
    {name} [played|rolled|fell] in the mud; [{he} got|{his} clothes were] [very |all |]dirty
    dark clouds [filled the sky|came]; it [began|started] to rain
    the sun came out after the rain; there was a rainbow in the sky
    the [hot|warm] sun shone on the [snowman|ice|snow|ice cream]; it [melted|began to melt|turned into water]
    the wet [clothes|shirts] hung in the sun; they [were dry|dried]
    it snowed all night; [everything was white|the children made a snowman]
    the night was very cold; the [pond|water] [froze|turned to ice]
    the sun went down; [it got dark|the moon and the stars came out]
    the sun came up; [it was morning|the birds began to sing|the sky grew light]
    the wind blew [hard|and blew]; [{name}'s hat flew away|the leaves fell off the trees|the kite flew high in the sky]
    lightning flashed; the thunder went boom
    {name} dropped the [glass|cup|plate|vase]; it [broke|broke into pieces|fell and broke]
    the egg [rolled off the table|fell on the floor]; it [cracked|broke]
    {name} [knocked over|bumped] the [milk|juice|paint]; it spilled [all over|on] the floor
    {name} [threw|kicked] the ball at the window; the glass broke
    {name} threw the ball up; it came back down
    {name} kicked the ball; it [rolled|flew|bounced] [away|down the hill|over the fence]
    {name} threw a [stick|ball] for the dog; the dog ran to get it
    a [pin|thorn|sharp stick] poked the balloon; it [popped|went pop]
    {name} let go of the [balloon|string]; it [floated|flew] [away|up into the sky]
    {name} blew into the balloon; it got bigger and bigger
    {name} [tripped on a rock|slipped on the ice|ran on the wet floor]; {he} fell down[ and hurt {his} knee|]
    {name} fell off {his} bike; {he} [hurt {his} leg|scraped {his} knee|started to cry]
    {name} touched the hot [stove|pan]; {he} burned {his} [hand|finger]
    a bee stung {name}; [it hurt a lot|{he} cried out]
    {name} planted a seed[ and watered it|]; [it grew into a flower|a little plant came up|it began to grow]
    nobody watered the [plant|flower]; it [dried up|turned brown|died]
    {name} left the [cake|toast|bread] in the oven too long; it [burned|was black and burnt]
    {name} [blew on|blew at] the candles; they went out
    {name} threw water on the fire; it went out
    {name} put wood on the fire; the room got warm
    {name} turned off the [light|lamp]; the room was dark
    {name} turned on the [light|lamp]; [the room was bright|{he} could see]
    {name} left the [gate|cage|door] open; the {pet} [got out|ran away]
    {name} left the [tap|water] running; the [tub|sink] [got too full|spilled over]
    {name} [pushed|bumped] the tower of blocks; it [fell down|crashed to the floor]
    a big wave came; it washed the sandcastle away
    {name} threw a [stone|rock] in the [pond|water]; it [sank to the bottom|made a big splash]
    {name} put a [leaf|paper boat] on the water; it floated away
    {name} [ate all the cookies|drank all the milk]; [there was none left|the jar was empty]
    {name} ate a big dinner; {he} was full
    {name} [banged the drum|shouted|slammed the door]; the baby woke up[ and cried|]
    {adult} [sang a soft song|rocked the baby]; the baby fell asleep
    the alarm clock rang; {name} woke up
    {name} [woke up late|walked too slowly]; {he} [missed the bus|was late for school]
    {name} ran the fastest; {he} won the race
    {name} practiced every day; {he} got better and better
    {name} [washed|scrubbed] the [dishes|cups|socks]; they were clean
    [dust|pepper] got in {name}'s nose; {he} sneezed
    {name} [pulled the cat's tail|stepped on the cat]; the cat [hissed|scratched {him}|ran away]
    {name} petted the cat; it [purred|began to purr]
    the dog saw {name} come home; it wagged its tail
    the dog [saw a cat|heard a stranger]; it [barked|began to bark]
    {name} [clapped|ran] at the birds; they flew away
    the egg began to crack; a little chick came out
    {name} pulled too hard on the [rope|string]; it snapped
    the bag had a hole in it; [the apples|the coins|everything] fell out
    {name} turned the key; the door opened
    {name} took the medicine; {he} felt better
    {name} mixed blue and yellow paint; it turned green
    {name} sat in the sun too long; {his} skin turned red
    the light turned red; the cars stopped
    {name} told a joke; everyone laughed
    the [show|song] ended; everyone clapped
    {name} shared {his} toys; {his} friends were happy

routines:
  fields: [first, second]
  tellings: |
    {when}{hero} {first:past}[ and|, and then {he}|. then {he}|. next, {he}] {second:past}.
    first {name} {first:past}. [then|after that,] {he} {second:past}.
    after {name} {first:past}, {he} {second:past}.
    {hero} liked to {first} and {second}.
  facts: |
    wake up in the morning; [get out of bed|get dressed|eat breakfast]
    [brush {his} teeth|put on {his} pajamas]; go to bed
    [lie down|close {his} eyes]; [fall asleep|go to sleep]
    put on {his} socks; put on {his} shoes
    put on {his} [coat and boots|shoes]; go outside
    wash {his} hands; sit down to eat
    finish {his} dinner; [wash the dishes|have dessert]
    pack {his} bag; go to school
    fill the tub; take a bath
    [peel the banana|pick an apple]; [eat it|take a bite]
    pour some milk; drink it
    make a wish; blow out the candles
    open the book; [begin to read|look at the pictures]
    climb up the slide; slide down
    dig a hole; plant a [seed|tree]
    mix the dough; put it in the oven
    write a letter; put it in the mail
    knock on the door; wait
    take a deep breath; jump in the water
    count [one, two, three, four, five|six, seven, eight, nine, ten|to ten]; go to look
    look [left and right|up and down|here and there|high and low]; go on
    swing back and forth; [laugh|go higher and higher]
    eat [bread and butter|milk and cookies|peanut butter and jelly]; wipe {his} mouth
    hear the music; [dance|sing a song]
    pick some flowers; [put them in a vase|give them to {adult}]
