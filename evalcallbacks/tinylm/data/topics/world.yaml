animals:
  fields: [animal, sound, home, food, move]
  weight: 3
  tellings: |
    the {animal} [said|says|went], "{sound}!"
    "{sound}," said the {animal}.
    {hero} heard a "{sound}". it was a {animal}.
    the {animal} [lived|lives|was at home|slept] {home}.
    the {animal} was hungry[, so it|. it] [ate|looked for|wanted] [some |]{food}.
    a {animal} [likes|loves] to eat {food}.
    {hero} fed the {animal} some {food}.
    {when}{hero} saw a [little |big |]{animal}. it {move:past}.
    the {animal} [can|liked to|began to] {move}.
  facts: |
    [dog|puppy]; woof; in a [kennel|dog house]; [bones|meat]; [bark|wag its tail|chase the ball]
    [cat|kitten]; meow; in a basket; [fish|milk]; [purr|climb a tree|chase a mouse]
    cow; moo; [on a farm|in the barn]; [grass|hay]; give milk
    pig; oink; [on a farm|in a pen]; corn; roll in the mud
    [sheep|lamb]; baa; in a field; grass; grow soft wool
    [horse|pony]; neigh; in a [stable|barn]; [hay|apples]; [gallop|run fast]
    duck; quack; [on the pond|by the lake]; bread; swim in the pond
    [hen|chicken]; cluck; in a coop; [corn|seeds]; lay an egg
    bird; [tweet|chirp]; in a [nest|tree]; [worms|seeds]; [fly in the sky|flap its wings|sing a song|build a nest]
    owl; hoot; in a tree; mice; fly at night
    bee; buzz; in a hive; nectar; [make honey|fly from flower to flower]
    frog; [ribbit|croak]; in a pond; [flies|bugs]; [hop|jump] into the water
    fish; blub; in the [water|sea|pond]; worms; swim [in the water|away]
    mouse; squeak; in a hole; cheese; [hide|run] from the cat
    [rabbit|bunny]; sniff; in a [hole|burrow]; carrots; [hop away|wiggle its long ears]
    lion; roar; in a den; meat; [roar|show its sharp teeth]
    bear; grr; in a cave; [honey|berries]; [growl|sleep all winter]
    monkey; ooh; in the jungle; bananas; swing from tree to tree
    snake; hiss; under a rock; eggs; slide through the grass
    squirrel; chip; in a tree; [nuts|acorns]; climb up the tree
    elephant; toot; at the zoo; leaves; [lift|spray water with] its long trunk
    wolf; awoo; in the forest; meat; howl at the moon

places:
  fields: [place, errand]
  weight: 1.3
  tellings: |
    {when}{hero} went to the {place} [to {errand}|and {errand:past}].
    {when}{hero} wanted to {errand}{so} went to the {place}.
    at the {place}, {name} {errand:past}.
    {hero} {errand:past} at the {place}.
    {adult} took {name} to the {place}. [there |]{he} {errand:past}.
  facts: |
    [park|playground]; [play on the swings|go down the slide|play with {his} friends]
    beach; [build a sandcastle|look for shells|play in the sand|splash in the waves]
    [store|shop|market]; buy [some food|milk and eggs|some fruit|a new {toy}]
    library; [borrow a book|read books]
    school; [learn to read and write|listen to the teacher]
    zoo; see the [animals|lions|monkeys|elephants]
    farm; [feed the chickens|see the cows and pigs|ride on a tractor]
    [pool|lake]; [swim|go for a swim]
    [pond|river]; [feed the ducks|catch fish]
    garden; [pick flowers|plant seeds|smell the roses]
    kitchen; [cook dinner|make lunch|get a snack]
    bathroom; [take a bath|brush {his} teeth]
    bedroom; [sleep|lie on {his} bed]
    bakery; buy [fresh bread|a cake]
    hospital; see a doctor
    station; [catch|wait for] the train
    airport; [get on a plane|fly far away]
    [forest|woods]; [walk under the tall trees|pick berries|sleep in a tent]
    party; [eat cake|play games|open presents]
    circus; see the clowns

doers:
  fields: [doer, deed]
  tellings: |
    the {doer} {deed:past}.
    {when}{hero} [saw|watched] a {doer} {deed}.
    who can {deed}? [a|the] {doer} can.
  facts: |
    [doctor|nurse]; [help sick people|make {him} feel better]
    teacher; [teach the children|read to the class]
    farmer; [grow corn|milk the cows|drive a tractor]
    baker; bake [bread|cakes]
    firefighter; put out the fire
    pilot; fly a plane
    driver; drive the [bus|car]
    mailman; bring the letters
    vet; help sick animals
    [king|queen|princess]; [wear a gold crown|live in a castle]
    pirate; [sail a ship|find the treasure]
    fairy; wave a magic wand
    dragon; breathe fire
    spider; spin a web
    caterpillar; turn into a butterfly
    turtle; hide in its shell
    [plane|kite|butterfly]; fly [high |]in the sky
    rocket; fly to the moon
    train; [run on the tracks|go choo choo]
    star; [twinkle|shine] in the night sky
