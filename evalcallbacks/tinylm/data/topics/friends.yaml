# Scenes that make sense only to a reader who keeps track of who has what.
friends:
  fields: [scene]
  weight: 5
  tellings: |
    {when}{scene}
  facts: |
    {name} had a {color} {toy}, and {name2} had a {color2} {toy2}. [{name} played with {his} {toy}|{name2} played with {his2} {toy2}|the {toy} was {color}|the {toy2} was {name2}'s].
    {name} gave {his} {toy} to {name2}. [now {name2} had the {toy}|{name2} thanked {name} for the {toy}|"thank you, {name}," said {name2}].
    {name} [put|hid|left] {his} {toy} {nook}. later, {he} [looked {nook} and found the {toy}|found the {toy} {nook}].
    {name} lost {his} {toy}. {name2} found it {nook} and gave [it|the {toy}] back to {name}.
    {name} [baked|bought|brought] a {treat} for {name2}. {name2} ate the {treat} and thanked {name}.
    {name} wanted a {treat}, but {name2} wanted a {treat2}. {adult} gave {name} the {treat} and {name2} the {treat2}.
    {name} had a {pet} and {name2} had a {pet2}. [{name} fed {his} {pet}|{name2} took {his2} {pet2} for a walk].
    {name} and {name2} went to the {spot}. {name} [threw the ball to|waved to|shared a {treat} with] {name2}.
    {name2} fell down, and {name} ran to help {him2}. {name} helped {name2} get up.
    the {pet} chased the {pet2}. the {pet2} ran away from the {pet} and hid {nook}.
    the {pet} took {name}'s {toy}. {name} ran after the {pet} to get the {toy} back.
    {name} saw a {pet} in the {spot}. "hello, little {pet}," {he} said. the {pet} looked at {him}.
    {name} painted {his} {toy} {color}. {he} showed the {color} {toy} to {name2}.
    {name} [sang|danced|swam|ran|read|drew] while {name2} [slept|watched|cooked|waited]. then it was {name2}'s turn.
    {name} and {name2} had a race. {name} was faster than {name2}, so [{name} won|{name2} lost].
    "what is your name?" asked {name2}. "my name is {name}," said the {child}.
    {name} asked {name2}, "can i play with your {toy}?" "yes, you can," said {name2}, and {he2} gave {name} the {toy}.
    {name} found a {toy} at the {spot}. {he} picked it up and took the {toy} home.
