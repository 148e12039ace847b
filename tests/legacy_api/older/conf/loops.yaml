- name: one_turn
  _target_: plug_ins.OneTurn
  turns: 7
